"""Every kernel that is built, and a way to launch any of them."""

import torch

import torchlass
from torchlass._ops.block.gated_norm import gated_norm
from torchlass._ops.block.linears import frozen_linear
from torchlass._ops.block.norm import Norm
from torchlass._ops.decoding import Appended, History, Slots, Visible, attend
from torchlass._ops.experts.composed import Experts
from torchlass._ops.experts.gate import Gate
from torchlass._ops.experts.layer import gated_layer
from torchlass._ops.loss.objective import Settings
from torchlass._ops.loss.stored import cross_entropy
from torchlass._plan.candidates import find_tiling, workspace_slices
from torchlass._plan.device import describe_device
from torchlass._runtime.native import binding
from torchlass._spec.dtypes import DTYPES, torch_dtype_name, torch_precision
from torchlass._spec.families import FAMILIES
from torchlass._spec.family import resolve
from torchlass._spec.tilings import kernel_dtype
from torchlass._weights.codebook import CODEBOOK, CodebookWeight
from torchlass._weights.format import Layer
from torchlass._weights.fp8 import FP8
from torchlass._weights.packed import PackedWeight

from ..support.branches import Ending, few_rows, run_branch


def kernels():
    """The family's name, the tiling and the dtype of each one that this GPU can run."""
    return [
        (name, tiling, dtype)
        for dtype in DTYPES
        for name, family in FAMILIES.items()
        for tiling in family.tilings
        if dtype in tiling.dtypes and kernel_dtype(tiling, dtype) == dtype
        if tiling.kernel == "portable" or describe_device(0).is_hopper
    ]


def launches(problem, config, with_inputs, make=torch.empty):
    """Functions that each run one of the kernel's paths, and return its outputs."""
    family, (m, n, k) = FAMILIES[problem.family], problem[2:5]
    dtype = getattr(torch, torch_dtype_name(problem.dtype))
    torch.set_float32_matmul_precision(torch_precision(problem.dtype))

    def new(*shape, transposed=False):
        tensor = make(shape[::-1] if transposed else shape, device="cuda", dtype=dtype)
        return tensor.T if transposed else tensor

    a, b = new(m, k, transposed=not problem.a_k_major), new(n, k, transposed=not problem.b_k_major)
    ops, text = torch.ops.torchlass, str(config)

    def vector(length, kind):
        if kind == "int64_t":
            return torch.randint(n, (length,), device="cuda")
        return new(length).float() if kind == "float32" else new(length)

    if family.is_packed:
        return [_packed_launch(problem, config, with_inputs, new)]
    if family.scale_rows is not None:
        return [_scaled_launch(problem, text, with_inputs, new)]
    if family.ragged:
        return [_grouped_launch(problem, text, with_inputs, new)]
    biases = [vector(n, kind) for kind in family.row_vectors]
    columns = [vector(m, kind) for kind in family.column_vectors]
    has_sources = family.usually_has_sources or (with_inputs and family.segments_n == 1)
    sources = [
        new(m, n).float() if kind == "float32" else new(m, n)
        for kind in family.sources
        if has_sources
    ]
    if problem.family != "linear":
        weights = [b] * (family.stacked * family.segments_n)
        segments = family.most_segments_k(find_tiling(config, problem.family), problem.dtype)
        operands = [a, *weights] + [*weights, a] * (segments - 1) * with_inputs
        operands += [a[: m // 2 + 1]] * (family.segments_m - 1)
        biases *= family.segments_n * (with_inputs or not family.is_linear)
        # The loss's scale keeps its exponentials finite, and its cap picks the functor.
        scalars, results = [0.05, 3.0 * with_inputs], len(family.outputs + family.reductions)
        arguments = operands, biases, columns, sources, "gelu", scalars, results, False, False, text
        return [lambda: ops.gemm_fused(problem.family, *arguments)]
    found = [
        lambda: [ops.gemm(a, b, *biases, *sources, config=text)],
        lambda: [ops.gemm(a, b, float_output=True, config=text)],
    ]
    if problem.majors == (False, False) and dtype != torch.float32:
        found.append(lambda: ops.gemm_with_sums(a.T, b.T, with_inputs, 1, False, False, text))
    return found


def _scaled_launch(problem, config, with_inputs, new):
    family, (m, n, k) = FAMILIES[problem.family], problem[2:5]
    dtype = getattr(torch, resolve(family.outputs[0], problem.dtype))
    groups, steps, ends = (5,) * bool(family.ragged), -(-k // 128), None
    a, b = (new(*shape).to(torch.float8_e4m3fn) for shape in [(m, k), (*groups, n, k)])
    if family.ragged:
        ends = (torch.tensor([0.1, 0.1, 0.47, 0.5, 1], device="cuda") * m).int()
    if not family.scale_rows:
        of_a, of_b = new(m).float(), new(n).float()
    else:
        of_a, of_b = new(m, steps).float(), new(*groups, -(-n // family.scale_rows), steps).float()
    adds, count = with_inputs and not family.ragged, 1 if with_inputs else family.segments_n
    added = [new(n).to(dtype)] * adds, new(m, n).to(dtype) if adds and family.sources else None
    arguments = a, of_a, [b] * count, [of_b] * count, *added, ends, dtype, config
    return lambda: torch.ops.torchlass.scaled_gemm(problem.family, *arguments)


def _packed_launch(problem, config, with_inputs, new):
    """With inputs, it has small groups and zero points. Its depth picks its bits."""
    family, (m, n, k) = FAMILIES[problem.family], problem[2:5]
    batch, bits, k = (5,) * bool(family.ragged), 4 << k // 128 % 2, k + -k % 32 * with_inputs
    is_alone = with_inputs or workspace_slices(config) > 1
    groups = k // 32 if with_inputs else 1
    count = family.stacked * (1 if is_alone else family.segments_n)

    def words(rows, cols):
        return torch.randint(2**31, (*batch, rows, cols), device="cuda", dtype=torch.int32)

    weight = words(n, -(-k * bits // 32)), new(*batch, n, groups) / 256
    zero_points = words(-(-n * bits // 32), groups) if with_inputs else None
    ends = (torch.tensor([0.1, 0.1, 0.47, 0.5, 1], device="cuda") * m).int() if batch else None
    bias = new(n) if with_inputs and not batch else None
    source = new(m, n) if with_inputs and family.sources else None
    lists = [[tensor] * count for tensor in (*weight, zero_points)]
    arguments = new(m, k), *lists, bits, [bias] * count, source, ends, "gelu", str(config)
    return lambda: torch.ops.torchlass.packed_gemm(problem.family, *arguments)


def fp8_launches():
    """A norm and an MLP with biases, which have each of the quantiser's formulas."""

    def launch(dtype):
        shapes = [(700, 264), (520, 264), (520, 264), (264, 520), (520,), (520,), (264,)]
        shapes += [(264,), (264,)]
        leaves = [
            torch.randn(s, device="cuda", dtype=dtype).div_(8).requires_grad_() for s in shapes
        ]

        def run():
            x, *tensors, weight, bias = leaves
            layers = [Layer(*tensors[i::3]) for i in range(3)]
            parts = {"format": FP8, "norm": (1e-5, 0.0, True), "activation": "silu"}
            (y,) = run_branch(x, layers, x, weight, bias, **parts)
            return [y.detach(), *torch.autograd.grad(y, leaves, y.detach())]

        return run

    dtypes = (torch.bfloat16, torch.float16, torch.float32) * describe_device(0).is_hopper
    return {f"an MLP in FP8, from {dtype}": launch(dtype) for dtype in dtypes}


def _grouped_launch(problem, config, with_inputs, new):
    """Five uneven groups, one of them empty."""
    family, (m, n, k) = FAMILIES[problem.family], problem[2:5]
    of_rows, lead = family.ragged == "rows", binding.window_rows()
    if family.gathers:  # A gathered row is a whole number of 16 bytes.
        k += -k % 8
    ends = (torch.tensor([0.1, 0.1, 0.47, 0.5, 1], device="cuda") * (m if of_rows else k)).int()
    a = new(m, k, transposed=not of_rows)
    b = new(n * (5 if of_rows else 1), k, transposed=not problem.b_k_major)
    picks = torch.randint(m, (m,), device="cuda")
    weights = [b.unflatten(0, (5, n)) if of_rows else b] * family.stacked
    operands = [a, *weights]
    if with_inputs and family.segments_k > 1:
        operands += [a[:, :24], *(weight[..., :24] for weight in weights)]
    biases = [new(5, n) for _ in family.row_vectors if with_inputs and of_rows]
    columns = [new(m).float() for _ in family.column_vectors]
    sources = [
        new(lead + m, n)[lead:] if of_rows else new(5, m, n)
        for _ in family.sources
        if of_rows or with_inputs
    ]

    def launch():
        dtypes = [torch.float32 if kind == "float32" else a.dtype for kind in family.outputs]
        outputs = [a.new_empty((m, n) if of_rows else (5, m, n), dtype=dtype) for dtype in dtypes]
        given = picks if family.gathers else None
        arguments = given, outputs, biases, columns, sources, "gelu", config
        return outputs + binding.grouped_gemm(problem.family, operands, ends, *arguments)

    return launch


def loss_launches():
    """The loss's passes, and its GEMM that is skipped or not, each with a name."""

    def launch(dtype, spread):
        x = torch.randn(700, 72, device="cuda", dtype=dtype).mul_(spread).requires_grad_()
        weight = torch.randn(5003, 72, device="cuda", dtype=dtype, requires_grad=True)
        target = torch.randint(5003, (700,), device="cuda")

        def run():
            losses = torchlass.linear_cross_entropy(x, weight, target, reduction="none")
            stored = cross_entropy(
                torchlass.linear(x, weight), Settings(target, None, -100, 0.0), "none"
            )
            gradients = torch.autograd.grad((losses + stored).sum(), (x, weight))
            return [losses.detach(), stored.detach(), *gradients]

        return run

    return {
        f"the loss in {dtype}, with a spread of {spread}": launch(dtype, spread)
        for dtype in (torch.bfloat16, torch.float16, torch.float32)
        for spread in (0.1, 5)
    }


def expert_launches():
    """A whole layer, with the passes around its GEMMs, and the kernels for few tokens."""

    def launch(tokens, gate):
        shapes = [(tokens, 1096), (tokens, 4), (16, 2 * 264, 1096), (16, 1096, 264)]
        leaves = [torch.randn(s, device="cuda").requires_grad_(tokens > 2) for s in shapes]
        indices = torch.randint(-1, 16, (tokens, 4), device="cuda")

        def run():
            x, weights, *others = binding.weight_copies(leaves, torch.bfloat16)
            halves = [t.requires_grad_(tokens > 2) for t in (x, weights, *others)]
            y = gated_layer(x, indices, weights, Experts(*others, None, None), gate, addends=[x, x])
            return [y.detach(), *(torch.autograd.grad(y, halves, y.detach()) if tokens > 2 else ())]

        return run

    clamped = [Gate("quick_gelu", 7.0, 1.0, interleaved) for interleaved in (False, True)]
    cases = [(2, Gate("silu")), *((700, gate) for gate in (Gate("silu"), *clamped))]
    return {
        f"experts on {tokens} tokens, with {gate}": launch(tokens, gate) for tokens, gate in cases
    }


def adapter_launches():
    """The passes around their GEMMs, with ranks that fill no slot."""
    x = torch.randn(700, 1096, device="cuda", dtype=torch.bfloat16)
    layers = [
        Layer(x.new_ones(rows, 1096), None, *(torch.randn(s, device="cuda") for s in shapes))
        for rows, rank in ((1000, 3), (264, 20), (520, 8))
        for shapes in [((rank, 1096), (rows, rank))]
    ]
    leaves = [matrix.requires_grad_() for layer in layers for matrix in layer[2:4]]

    def run():
        outputs = run_branch(x, layers)
        values = [output.detach() for output in outputs]
        return [*values, *torch.autograd.grad(outputs, leaves, values)]

    return {"three adapters": run}


def attention_launches():
    """Rows of one part and of many, for each type."""

    def launch(dtype, batch, length):
        query, key = (torch.randn(batch, n, 1, 80, device="cuda", dtype=dtype) for n in (14, 2))
        slots = Slots(*torch.randn(2, batch, 2, length, 80, device="cuda", dtype=dtype), 0)
        starts = torch.arange(batch, device="cuda")[:, None] * length // batch
        history = History.of(torch.arange(length, device="cuda") >= starts, 1, 14)
        appended, mask = Appended(slots, key), Visible.of(history, 0)
        return lambda: [attend(query, appended, appended, mask, 0.1, 0.0)]

    return {
        f"attention of {batch} rows in {dtype}": launch(dtype, batch, length)
        for dtype in (torch.bfloat16, torch.float16, torch.float32)
        for batch, length in [(3, 5000), (40, 900)]
    }


def pass_launches():
    kinds = loss_launches, row_launches, decoding_launches, expert_launches, adapter_launches
    kinds += fp8_launches, attention_launches, fused_row_launches, codebook_launches
    return {name: run for kind in kinds for name, run in kind().items()}


def decoding_launches():
    """Each kind of weight, with each thing that may follow its layers."""

    def launch(dtype, bits):
        depth, cols = 2048 + 96, 40 * 128

        def new(*shape):
            return torch.randn(shape, device="cuda", dtype=dtype)

        def words(*shape):
            return torch.randint(2**31, shape, device="cuda", dtype=torch.int32)

        def layer(rows):
            if bits == 16:
                return Layer(new(rows, depth))
            values, zeros = (
                words(rows, depth * bits // 32),
                words(-(-rows * bits // 32), depth // 32),
            )
            return Layer(PackedWeight(values, new(rows, depth // 32) / 256, zeros, bits, depth))

        x, angles, of_heads = new(5, depth), new(1, 128), layer(cols)
        norm = Norm(None, None, 1e-6, 0, False, dtype)
        rotating = Ending(cos=angles, sin=angles, head_width=128)
        endings = [(1, Ending(residual=new(1, cols))), (2, Ending("silu")), (3, rotating)]
        # These layers end inside a unit.
        calls = [(x, [layer(5002)] * 2, Ending())]
        calls += [(x[:1], [of_heads] * count, ending) for count, ending in endings]
        return lambda: [y for rows, *rest in calls for y in few_rows(rows, norm, *rest)]

    return {
        f"decoding in {dtype} by weights of {bits} bits": launch(dtype, bits)
        for dtype in (torch.bfloat16, torch.float16)
        for bits in (4, 8, 16)
        if bits < 16 or dtype is torch.bfloat16
    }


def codebook_launches():
    """NF4 with double quantisation: decoding whole words and single values, and a few rows."""

    def launch(dtype, rows=5002, depth=2080):
        codes, scales = (
            torch.randint(256, (rows * depth // share,), device="cuda", dtype=torch.uint8)
            for share in (2, 64)
        )
        outer, table, offset = (torch.rand(n, device="cuda") for n in (len(scales) // 255, 256, 1))
        weight = CodebookWeight(codes, scales, outer, table, offset, 1, 64, depth, 0, rows)
        ragged = weight._replace(depth=depth - 3, first_row=1, rows=34)
        x = torch.randn(5, depth, device="cuda", dtype=dtype)
        return lambda: [
            weight.decoded(dtype),
            ragged.decoded(dtype),
            frozen_linear(x, CODEBOOK, Layer(weight)),
        ]

    return {f"NF4 in {dtype}": launch(dtype) for dtype in (torch.bfloat16, torch.float16)}


def fused_row_launches():
    """Residuals, and norms with samples, a sum or a gate, forward and backward."""

    def launch(dtype, width):
        shapes = [(3, 700, width), (width,), (3, 1, width)]
        leaves = [torch.randn(s, device="cuda", dtype=dtype).requires_grad_() for s in shapes]
        x, vector, samples = leaves
        norm = Norm(vector, vector, 1e-6, 0.0, True, dtype)

        def run():
            # Each run must draw the same masks.
            torch.cuda.manual_seed(0)
            y = norm._replace(weight=samples, bias=samples).run(x)
            y = binding.residual(y, x, samples, 0.0, 1.0, dtype)
            y = binding.residual(y, x, None, 0.1, 1.0, dtype)
            y = gated_norm(binding.normed_residual(y, x, 0.1, 1.0, dtype, *norm), x, norm, "silu")
            return [y.detach(), *torch.autograd.grad(y, leaves, y.detach())]

        return run

    return {
        f"fused rows of {width} in {dtype}": launch(dtype, width)
        for dtype in (torch.bfloat16, torch.float16, torch.float32)
        for width in (40, 1288)
    }


def row_launches():
    """The norms and rotations, forward and backward, each with a name."""

    def launch(dtype, width):
        shapes = [(3, 700, 5 * width), (5 * width,), (5 * width,), (width,), (700, width - 16)]
        x, weight, bias, head_weight, angles = (
            torch.randn(s, device="cuda", dtype=dtype) for s in shapes
        )
        leaves = [tensor.requires_grad_() for tensor in (x, weight, bias, head_weight)]

        def run():
            y = torchlass.norm(x, weight, bias, kind="layer", residual=x)
            heads = y.view(3, 700, 5, width).transpose(1, 2)
            normed = {"query_weight": head_weight} if width <= 256 else {}
            q, k = torchlass.rope(heads, heads[:, :2], angles.cos(), angles.sin(), **normed)
            gradients = torch.autograd.grad(
                (q, k), leaves[: 3 + len(normed)], (q.detach(), k.detach())
            )
            return [q.detach().contiguous(), k.detach().contiguous(), *gradients]

        return run

    return {
        f"a norm and RoPE in {dtype}, with heads of {width}": launch(dtype, width)
        for dtype in (torch.bfloat16, torch.float32)
        for width in (48, 256, 512)
    }
