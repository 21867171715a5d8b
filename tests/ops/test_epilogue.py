"""Epilogues that users write. They are compiled here even without a GPU."""

import functools
import pickle
import subprocess
import sys

import pytest
import torch

import torchlass
from examples.softcap import softcap
from support.checking import (
    as_float64,
    assert_exact,
    base_config,
    choosing,
    gradients,
    integers,
    preferring,
)
from torchlass._build import custom
from torchlass._plan import cost_model
from torchlass._runtime import native, routing
from torchlass._spec.families import CUSTOM_GRADIENT_TILINGS, FAMILIES

EVERY_INPUT = torchlass.Epilogue(
    "return (x * scale + shift) * per_token + per_feature - mask;",
    derivative="return scale * per_token;",
    scalars=["scale", "shift"],
    row_vectors=["per_feature"],
    column_vectors=["per_token"],
    tensors=["mask"],
)

LEARNED = torchlass.Epilogue(
    "return x * gain * per_token + scale * shift * mask;",
    derivative={
        "x": "return gain * per_token;",
        "gain": "return x * per_token;",
        "per_token": "return x * gain;",
        "shift": "return scale * mask;",
        "mask": "return scale * shift;",
    },
    scalars=["scale"],
    row_vectors=["gain", "shift"],
    column_vectors=["per_token"],
    tensors=["mask"],
)


@pytest.fixture(scope="module", autouse=True)
def private_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TORCH_EXTENSIONS_DIR", str(tmp_path_factory.mktemp("extensions")))
        yield


def test_processes_share_one_build(built, tmp_path, monkeypatch):
    cache = tmp_path / "a cache" / "torchlass"
    monkeypatch.setenv("TORCH_EXTENSIONS_DIR", str(cache.parent))
    script = (
        "import sys; from examples.softcap import softcap\n"
        "from torchlass._build import custom; from torchlass._runtime import native\n"
        "print(custom.load(softcap._family, 'hopper', 'bfloat16'))\n"
        "assert any(softcap._family in name for name in native.binding.kernel_names())\n"
        "print('torch.utils.cpp_extension' in sys.modules)\n"
    )
    runs = [
        subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE, text=True)
        for _ in range(2)
    ]
    (first, first_built), (second, second_built) = (
        run.communicate()[0].splitlines() for run in runs
    )
    assert first == second
    assert sorted([first_built, second_built]) == ["False", "True"]
    assert [str(path) for path in cache.iterdir() if path.suffix != ".lock"] == [first]


def test_every_kind_of_input_compiles(built):
    custom.load(EVERY_INPUT._family, "portable", "float16")
    assert sum(EVERY_INPUT._family in name for name in native.binding.kernel_names()) >= 3


@pytest.mark.parametrize(
    ("code", "derivative", "message"),
    [
        (
            "float y = 2 * x;\nreturn tanhh(y);",
            None,
            'code, line 2: .*"tanhh".*\n    return tanhh\\(y\\);$',
        ),
        (
            "return x;",
            "float slope = x;",
            "derivative, line 1: missing return.*\n    float slope = x;$",
        ),
    ],
)
def test_a_compile_error_shows_the_users_line(built, code, derivative, message):
    broken = torchlass.Epilogue(code, derivative=derivative)
    with pytest.raises(RuntimeError, match=f"does not compile:\n{message}"):
        custom.load(broken._family, "portable", "float16")


def test_a_missing_toolkit_is_named(monkeypatch, tmp_path):
    monkeypatch.setenv("CUDA_HOME", str(tmp_path))
    with pytest.raises(RuntimeError, match="needs a CUDA toolkit"):
        custom.load(torchlass.Epilogue("return -x;")._family, "portable", "float16")


@pytest.mark.parametrize(
    ("names", "message"),
    [
        ({"scalars": "cap"}, "must be a list"),
        ({"tensors": ["a", "b", "c"]}, "at most 2 names"),
        ({"scalars": [3]}, "3 cannot name an input"),
        ({"scalars": ["x"]}, "'x' cannot name an input"),
        ({"scalars": ["a"], "tensors": ["a"]}, "'a' cannot name an input"),
        ({"scalars": ["a); b("]}, "cannot name an input"),
    ],
)
def test_bad_names_are_refused(names, message):
    with pytest.raises(ValueError, match=message):
        torchlass.Epilogue("return x;", **names)


def test_code_must_be_text():
    with pytest.raises(TypeError, match=r"code is a string of CUDA C\+\+.*got function"):
        torchlass.Epilogue(lambda x: x)
    with pytest.raises(TypeError, match=r"derivative is a string.*got int"):
        torchlass.Epilogue("return x;", derivative=0)


def test_bad_uses_are_refused():
    x = torch.ones(4, 8, requires_grad=True)
    with pytest.raises(TypeError, match=r"takes the inputs \['cap'\], but was given \['limit'\]"):
        softcap(limit=3)._arguments(x)
    with pytest.raises(TypeError, match="cap must be a number, got Tensor"):
        softcap(cap=x)._arguments(x)
    with pytest.raises(RuntimeError, match="has no derivative"):
        torchlass.Epilogue("return -x;")._arguments(x)
    with pytest.raises(RuntimeError, match="no gradient for its input t"):
        torchlass.Epilogue("return t;", tensors=["t"])(t=x)._arguments()
    with pytest.raises(RuntimeError, match="runs only on torchlass's kernels"):
        torchlass.linear(x, x, activation=softcap(cap=3))


def test_only_tensors_have_derivatives():
    with pytest.raises(
        ValueError, match=r"derivative has \['cap', 'y'\], but only x and the named"
    ):
        torchlass.Epilogue("return x;", derivative={"y": "", "cap": ""}, scalars=["cap"])


def learned_inputs(n, dtype, device="cuda"):
    """linear's four tensors, and then LEARNED's."""
    shapes = [(2, 75, 104), (n, 104), (n,), (2, 75, n), (n,), (n,), (2, 75, 1), (75, n)]
    tensors = [integers(*shape, dtype=dtype, device=device) for shape in shapes]
    return [(t * (torch.rand_like(t) < 0.4)).requires_grad_() for t in tensors]


def learned(x, weight, bias, residual, gain, shift, per_token, mask, **options):
    bound = LEARNED(scale=2, gain=gain, shift=shift, per_token=per_token, mask=mask)
    return torchlass.linear(x, weight, bias, activation=bound, residual=residual, **options)


def check_learned(function, tensors):
    x, weight, bias, residual, gain, shift, per_token, mask = exact = as_float64(*tensors)
    expected = (x @ weight.T + bias) * gain * per_token + 2 * shift * mask + residual
    y, grad = function(*tensors), integers(*expected.shape)
    assert_exact(y, expected)
    trained = [[t for t in side if t.requires_grad] for side in (tensors, exact)]
    for actual, truth in zip(
        gradients(y, trained[0], grad), gradients(expected, trained[1], grad), strict=True
    ):
        assert_exact(actual, truth)


def test_named_tensors_get_gradients_of_their_shapes(built, monkeypatch):
    monkeypatch.setattr(routing, "_missing_kernel", lambda device, dtype: None)
    tensors = learned_inputs(40, torch.float16, "meta")
    compiled = torch.compile(learned, fullgraph=True, backend="aot_eager")
    for function, trained in [(compiled, tensors), *((learned, [tensor]) for tensor in tensors)]:
        for tensor in tensors:
            tensor.requires_grad_(any(tensor is t for t in trained))
        grads = torch.autograd.grad(function(*tensors).sum(), trained)
        assert [(g.shape, g.dtype) for g in grads] == [(t.shape, t.dtype) for t in trained]


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize("kernel", ["hopper", "portable"])
def test_named_tensors_are_learned_on_every_tile(kernel, dtype, request):
    if kernel == "hopper":
        request.getfixturevalue("hopper")
    name = str(dtype).removeprefix("torch.")
    for tiling in CUSTOM_GRADIENT_TILINGS:
        if tiling.kernel != kernel or name not in tiling.dtypes:
            continue
        wanted = base_config(tiling)

        def choose(problem, device, invariant, wanted=wanted):
            ranked = cost_model.ranked(problem, device)
            others = [config for config in ranked if config.kernel == kernel] or ranked
            return wanted if problem.family.endswith("_gradient") else others[0]

        with choosing(choose), torchlass.record() as calls:
            for n in (392, 203):
                check_learned(learned, learned_inputs(n, dtype))
        assert calls[1].config == wanted

    if dtype == torch.float32:
        return
    with preferring(lambda config: config.kernel == kernel):
        tensors = learned_inputs(136, dtype)
        check_learned(functools.partial(learned, out_dtype=torch.float32), tensors)
        check_learned(torch.compile(learned, fullgraph=True, backend="aot_eager"), tensors)
        for trained in tensors:
            for tensor in tensors:
                tensor.requires_grad_(tensor is trained)
            check_learned(learned, tensors)


def test_it_survives_pickling():
    stored = pickle.dumps(softcap(cap=30))
    assert b"torchlass._" not in stored
    assert pickle.loads(pickle.dumps(LEARNED))._family == LEARNED._family
    assert pickle.loads(stored)._arguments() == (softcap._family, [30.0], [], [], [])


@pytest.mark.gpu
@pytest.mark.parametrize("kernel", ["hopper", "portable"])
def test_every_kind_of_input_on_every_tile(kernel, request):
    if kernel == "hopper":
        request.getfixturevalue("hopper")
    configs = [
        base_config(t)
        for t in FAMILIES[EVERY_INPUT._family].tilings
        if t.kernel == kernel and "bfloat16" in t.dtypes
    ]
    for config in configs:
        for n, out_dtype in [(392, None), (203, None), (203, torch.float32)]:
            tensors = [
                integers(*shape, dtype=torch.bfloat16, grad=True)
                for shape in [(2, 150, 72), (n, 72), (n,), (2, 150, n)]
            ]
            per_feature, per_token, mask = (
                integers(*shape, dtype=torch.bfloat16) for shape in [(n,), (2, 150, 1), (150, n)]
            )
            bound = EVERY_INPUT(
                scale=2, shift=-1, per_feature=per_feature, per_token=per_token, mask=mask
            )
            y = torchlass.linear(
                *tensors[:3],
                activation=bound,
                residual=tensors[3],
                out_dtype=out_dtype,
                config=config,
            )
            x, weight, bias, residual = exact = as_float64(*tensors)
            expected = ((x @ weight.T + bias) * 2 - 1) * per_token + per_feature - mask + residual
            assert_exact(y, expected)
            grad = integers(*y.shape)
            for actual, truth in zip(
                gradients(y, tensors, grad), gradients(expected, exact, grad), strict=True
            ):
                assert_exact(actual, truth)


@pytest.mark.gpu
def test_soft_capping_matches_torch_eager_and_compiled():
    x = torch.randn(2048, 256, device="cuda", dtype=torch.bfloat16, requires_grad=True)
    weight, grad = torch.randn_like(x[:1024]), x.new_empty(2048, 1024).normal_()

    def outputs(function, x, weight):
        y = function(x, weight)
        return y, *gradients(y, [x], grad)

    def ours(x, weight):
        return torchlass.linear(x, weight, activation=softcap(cap=30.0))

    def theirs(x, weight):
        return 30 * torch.tanh(x @ weight.T / 30)

    eager, exact = outputs(theirs, x, weight), outputs(theirs, *as_float64(x, weight))
    for function in (ours, torch.compile(ours, fullgraph=True, backend="aot_eager")):
        for actual, rival, truth in zip(outputs(function, x, weight), eager, exact, strict=True):
            assert (actual - truth).norm() <= 1.5 * (rival - truth).norm()
    with pytest.raises(RuntimeError, match="no second derivative"):
        torch.autograd.grad(ours(x, weight).sum(), x, create_graph=True)
