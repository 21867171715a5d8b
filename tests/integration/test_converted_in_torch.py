"""A converted model under torch's compilers, modes and transforms."""

import copy
import functools
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts
from torch.utils.flop_counter import FlopCounterMode

import torchlass
from support.converting import (
    SMALL_MODEL_GEMMS,
    WIDTH,
    Gemms,
    assert_as_accurate,
    check_against_stock,
    forward_gemms,
    on,
    output_and_gradients,
    small_model,
    tokens,
)
from torchlass._build.toolkit import find_toolkit


@pytest.fixture
def model(device):
    return torchlass.convert(small_model(device))


def stock_twin(model):
    return torchlass.revert(copy.deepcopy(model))


def assert_same_bits(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def test_autocast(device):
    model = torchlass.convert(small_model(device, torch.float32))
    stock, x = stock_twin(model), tokens(device=device).float()

    def run(side):
        with torch.autocast(device, torch.bfloat16):
            return side(x)

    with Gemms() as gemms:
        ours = output_and_gradients(model, run)
    assert gemms.counts["gated"] == gemms.counts["activation"] == 1 and not gemms.counts["torch"]
    assert (ours["output"].dtype, ours["0.fc1.weight"].dtype) == (torch.bfloat16, torch.float32)
    assert_as_accurate(ours, output_and_gradients(stock, run), output_and_gradients(stock, on(x)))


def test_autocast_casts_each_weight_once_and_leaves_float64(device):
    model = torchlass.convert(small_model(device, torch.float32))
    x, casts = tokens(device=device), []

    class WeightCasts(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            if func is torch.ops.aten._to_copy.default and isinstance(args[0], nn.Parameter):
                casts.append(id(args[0]))
            return func(*args, **(kwargs or {}))

    with torch.autocast(device, torch.bfloat16), WeightCasts():
        model(x), model(x)
    assert sorted(casts) == sorted(map(id, model.parameters()))
    with torch.autocast(device, torch.bfloat16), torchlass.flags(strict=False):
        assert model.double()(x.double()).dtype == torch.float64


def test_the_output_can_be_changed_in_place(model, device):
    x = tokens(device=device)
    mlp = model[0]
    gemms = check_against_stock(mlp, stock_twin(mlp), lambda side: on(x)(side).mul_(2))
    assert gemms["activation_gradient"] == 1


def test_frozen_weights_cost_no_gemm(model, device):
    y = model.requires_grad_(False)(tokens(device=device).requires_grad_())
    with Gemms() as gemms:
        y.sum().backward()
    assert gemms.counts == {
        "plain": 2,
        "products": 1,
        "gated_gradient": 1,
        "activation_gradient": 1,
    }


def test_compile_has_no_break_and_keeps_sizes_symbolic(model, device):
    torch.compiler.reset()
    compiled = torch.compile(model, fullgraph=True, dynamic=True, backend="aot_eager")
    for length, stance in [(5, "default"), (24, "fail_on_recompile")]:
        x = tokens(length, 3, device=device).transpose(0, 1)
        with torch.compiler.set_stance(stance):
            ours = output_and_gradients(model, lambda _, x=x: compiled(x))
        # A compiled backward may pick other kernels, which round a few sums the other way.
        torch.testing.assert_close(ours, output_and_gradients(model, on(x)), rtol=0.02, atol=0.02)


def test_a_compiled_model_follows_dropout(model, device):
    model[0].drop.p = 1.0
    torch.compiler.reset()
    compiled, x = torch.compile(model, fullgraph=True, backend="eager"), tokens(device=device)
    results = [compiled.train(training)(x) for training in (False, True)]
    assert not torch.equal(*results)
    assert_same_bits(results, [model.train(training)(x) for training in (False, True)])


@pytest.mark.gpu
def test_inductor():
    model, x = torchlass.convert(small_model("cuda")), tokens(device="cuda")
    stock = stock_twin(model)
    torch.compiler.reset()
    compiled = torch.compile(model, fullgraph=True, dynamic=True, options={"compile_threads": 1})
    with torchlass.record() as calls:
        ours = output_and_gradients(model, lambda _: compiled(x))
    assert len(calls) >= 14 and all(call.config for call in calls)
    truth = output_and_gradients(copy.deepcopy(stock).float(), on(x))
    assert_as_accurate(ours, output_and_gradients(stock, on(x)), truth)


@pytest.mark.parametrize("strict", [False, True])
def test_export(model, device, strict):
    sizes = ({0: torch.export.Dim("tokens")},)
    example = (tokens(5, device=device),)
    program = torch.export.export(model, example, dynamic_shapes=sizes, strict=strict)
    assert str(program.graph).count("torchlass.branch") == 2
    x = tokens(9, device=device)
    assert_same_bits(program.module()(x), model(x))


def test_an_aotinductor_package(model, device, tmp_path, monkeypatch):
    if device == "cuda":
        monkeypatch.setattr("torch.utils.cpp_extension.CUDA_HOME", str(find_toolkit()))
    x = tokens(device=device)
    with torch.no_grad():
        program = torch.export.export(model, (x,))
        path = str(tmp_path / "model.pt2")
        torch._inductor.aoti_compile_and_package(program, package_path=path)
        assert_same_bits(torch._inductor.aoti_load_package(path)(x), model(x))


def test_a_vectorised_jacobian(model, device):
    x = tokens(2, device=device)
    jacobian = functools.partial(torch.autograd.functional.jacobian, model, x)
    torch.testing.assert_close(jacobian(vectorize=True), jacobian(), rtol=0.02, atol=1e-3)


def test_fx_traces_torchs_ops(model, device):
    with torchlass.flags(strict=False):
        traced = torch.fx.symbolic_trace(model)
    x = tokens(device=device)
    torch.testing.assert_close(traced(x), stock_twin(model)(x))


@pytest.mark.gpu
def test_a_training_step_in_a_cuda_graph():
    model, x = torchlass.convert(small_model("cuda")), tokens(device="cuda")

    def step():
        y = model(x)
        return [y.detach(), *torch.autograd.grad(y.square().sum(), list(model.parameters()))]

    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step()
    with torch.cuda.graph(graph, stream=stream):
        captured = step()
    x.normal_()
    nn.init.normal_(model[1].gate.weight)
    graph.replay()
    assert_same_bits(captured, step())


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(model, device, reentrant):
    x = tokens(device=device).requires_grad_()
    with Gemms() as gemms:
        ours = output_and_gradients(model, lambda m: checkpoint(m, x, use_reentrant=reentrant))
    assert gemms.counts["gated"] == 2
    assert_same_bits(ours, output_and_gradients(model, on(x)))


def test_selective_checkpointing_saves_the_documented_operators(model, device):
    saved = [torch.ops.torchlass.gemm.default, torch.ops.torchlass.gemm_fused.default]
    contexts = functools.partial(create_selective_checkpoint_contexts, saved)
    x = tokens(device=device)
    with Gemms() as selective:
        ours = output_and_gradients(
            model, lambda m: checkpoint(m, x, use_reentrant=False, context_fn=contexts)
        )
    with Gemms() as plain:
        assert_same_bits(ours, output_and_gradients(model, on(x)))
    assert selective.counts == plain.counts


def flops(run):
    with FlopCounterMode(display=False) as counter:
        run().sum().backward()
    return counter.get_total_flops()


def test_flop_counts_equal_torchs(model, device):
    stock, x = stock_twin(model), tokens(device=device).requires_grad_()
    assert flops(lambda: model(x)) == flops(lambda: stock(x)) > 0

    # The counter hooks every module, which turns fusion off. The functions show the fused count.
    mlp, gated = stock[0], stock[1]
    weights = gated.gate.weight, gated.up.weight, gated.down.weight
    assert flops(lambda: torchlass.gated_mlp(x, *weights)) == flops(lambda: gated(x))
    assert flops(lambda: torchlass.mlp(x, mlp.fc1.weight, mlp.fc2.weight)) == flops(lambda: mlp(x))
    a, b = x.detach(), x.detach().mT
    with FlopCounterMode(display=False) as counter:
        torch.ops.torchlass.gemm_into(a @ b, a, a)
    assert set(counter.get_flop_counts()["Global"].values()) == {2 * 4 * 6 * 6 * WIDTH}


def test_flop_formulas_register_whichever_is_imported_first(built):
    root = Path(torchlass.__file__).parent.parent
    for imports in ("torchlass, torch.utils.flop_counter", "torch.utils.flop_counter, torchlass"):
        ops = "{torch.ops.torchlass.gemm, torch.ops.torchlass.head_losses}"
        check = f"assert {ops} <= torch.utils.flop_counter.flop_registry.keys()"
        subprocess.run([sys.executable, "-c", f"import {imports}; {check}"], cwd=root, check=True)


def test_functional_call_uses_the_given_weights(model, device):
    other, x = torchlass.convert(small_model(device)), tokens(device=device)
    run = functools.partial(torch.func.functional_call, model, dict(other.named_parameters()))
    assert forward_gemms(run, x) == SMALL_MODEL_GEMMS
    assert_same_bits(run(x), other(x))


def test_torch_func_and_forward_mode(model, device):
    x = tokens(device=device)

    def transforms(side):
        def loss(parameters, sample):
            return torch.func.functional_call(side, parameters, sample).square().sum()

        per_sample = torch.vmap(torch.func.grad(loss), (None, 0))
        return per_sample(dict(side.named_parameters()), x), torch.func.jvp(side, (x,), (x,))

    expected = transforms(stock_twin(model))
    assert expected[1][1].any()
    with torchlass.flags(strict=False):
        assert_same_bits(transforms(model), expected)
        with forward_ad.dual_level():
            tangent = forward_ad.unpack_dual(model(forward_ad.make_dual(x, x))).tangent
    torch.testing.assert_close(tangent, expected[1][1])


def test_double_backward(model, device):
    x = tokens(device=device)

    def input_gradient(side):
        leaf = x.to(side[2].weight.dtype).detach().requires_grad_()
        return torch.autograd.grad(side(leaf).square().sum(), leaf, create_graph=True)[0]

    assert not check_against_stock(model, stock_twin(model), input_gradient)["torch"]


def test_jagged_input_goes_to_torch(model, device):
    rows = [tokens(3, device=device), tokens(5, device=device)]
    x = torch.nested.nested_tensor(rows, layout=torch.jagged)
    with torchlass.flags(strict=False):
        assert_same_bits(model(x).values(), stock_twin(model)(x).values())


class Quantised(torch.Tensor):
    """Like a quantised weight, it gives `linear` a meaning that its storage does not show."""

    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        with torch._C.DisableTorchFunctionSubclass():
            if func is nn.functional.linear:
                return func(args[0], args[1] / 4, *args[2:])
            return func(*args, **(kwargs or {}))


@pytest.mark.parametrize("name", ["gate", "up", "down"])
def test_a_weight_subclass_gets_torchs_linear(model, device, name):
    model.requires_grad_(False)
    stock, x = stock_twin(model)[1], tokens(device=device)
    for mlp in (model[1], stock):
        layer = mlp.get_submodule(name)
        layer._parameters["weight"] = (4 * layer.weight).as_subclass(Quantised)
    with torchlass.flags(strict=False):
        torch.testing.assert_close(model[1](x), stock(x), rtol=0.02, atol=0.01)


class WithResidual(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        self.up, self.down = nn.Linear(WIDTH, 2 * WIDTH), nn.Linear(2 * WIDTH, WIDTH)

    def forward(self, x):
        return x + self.down(nn.functional.gelu(self.up(self.norm(x))))


@pytest.mark.parametrize("node", ["C++", "Python"])
def test_compiled_autograd_with_the_input_as_the_residual(device, node, monkeypatch):
    if node == "Python":
        monkeypatch.setattr("torchlass._ops.block.branch._plain", lambda *_: [])
    model = torchlass.convert(WithResidual().to(device, torch.bfloat16))
    x, grad = tokens(3, 7, device=device).requires_grad_(), tokens(3, 7, device=device)
    leaves = [x, *model.parameters()]
    expected = torch.autograd.grad(model(x), leaves, grad)
    loss = (model(x) * grad).sum()
    torch.compiler.reset()
    with torch._dynamo.compiled_autograd._enable(torch.compile(backend="aot_eager")):
        loss.backward()
    torch.testing.assert_close([leaf.grad for leaf in leaves], list(expected))


def test_a_model_that_has_run_compiled_follows_convert_and_revert(device):
    model, ran = nn.Sequential(WithResidual()).to(device, torch.bfloat16), []

    def backend(graph, _):
        is_converted = any("torchlass" in str(node.target) for node in graph.graph.nodes)
        return lambda *inputs: ran.append(is_converted) or graph(*inputs)

    torch.compiler.reset()
    compiled = torch.compile(lambda model, x: model(x), backend=backend, fullgraph=True)
    for change in (lambda model: model), torchlass.convert, torchlass.revert:
        change(model)
        for _ in range(2):
            compiled(model, tokens(3, 7, device=device))
    assert ran == [False, False, True, True, False, False]
