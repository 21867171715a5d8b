"""What a user sees on a card where large GEMMs go to torch."""

import copy

import pytest
import torch
from torch import nn

import torchlass
from support.cards import A100, B200, planning_for
from support.checking import as_float64, assert_exact, gradients, integers, precision
from support.converting import check_against_stock, on, small_model, tokens
from torchlass._cli.bench import layer_rows
from torchlass._cli.check import cases, judge, run_case
from torchlass._plan import to_torch, tuning
from torchlass._runtime.native import binding

pytestmark = pytest.mark.gpu


@pytest.fixture
def b200():
    with planning_for(B200), torchlass.flags(strict=False):
        yield


@pytest.fixture
def at_any_size(monkeypatch, b200):
    monkeypatch.setattr(to_torch, "_LAUNCH_MICROSECONDS", -1e9)


def went_to_torch(calls):
    return [call.fallback is not None and call.config is None for call in calls]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
def test_every_function_forward_and_backward(dtype, at_any_size):
    for case in cases(2100, 4104, 264, "cuda"):
        outcome = judge(case, dtype, "cuda")
        assert outcome.passed, (case.name, outcome)
        has_groups = case.name in ("grouped_mm", "moe")
        if case.name == "norm" or (has_groups and dtype != torch.bfloat16):
            continue
        # The loss's second launch stays, since it nearly always returns at once.
        allowed = ["torch", *["portable, torch"] * ("entropy" in case.name)]
        assert outcome.ran_on in allowed, case.name


def test_tf32(at_any_size):
    x, weight = (integers(rows, 72, dtype=torch.float32) for rows in (300, 136))
    with precision("tfloat32"), torchlass.record() as calls:
        y = torchlass.linear(x, weight, activation="relu")
    assert went_to_torch(calls) == [True] and calls[0].dtype == "tfloat32"
    assert_exact(y, (x.double() @ weight.double().T).relu())


def test_the_loss_of_a_logit_far_above_its_targets(at_any_size):
    x, weight = 4 * integers(2100, 64), integers(4104, 64)
    target = torch.randint(4104, (2100,), device="cuda")
    with torchlass.record() as calls:
        found = torchlass.linear_cross_entropy(x, weight, target, reduction="none")
    assert went_to_torch(calls) == [True, False]
    exact = nn.functional.cross_entropy(x.double() @ weight.double().T, target, reduction="none")
    assert exact.max() > 100
    torch.testing.assert_close(found.double(), exact, rtol=2**-7, atol=1e-3)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_tokens_past_the_count_may_hold_anything(dtype, at_any_size):
    a, b, out = integers(500, 136), integers(500, 72), integers(136, 72, dtype=dtype)
    exact = a[:301].double().T @ b[:301].double() + out
    a[301:] = b[301:] = torch.nan
    count = torch.tensor(301, dtype=torch.int32, device="cuda")
    with torchlass.record() as calls:
        binding.leading_gemm(out, a.T, b.T, count, True, True)
    assert went_to_torch(calls) == [True]
    assert_exact(out, exact)


def test_groups_with_a_bias_stay(at_any_size):
    x, weights, bias = integers(300, 64), integers(2, 72, 64), integers(2, 72)
    ends = torch.tensor([100, 300], dtype=torch.int32, device="cuda")
    with torchlass.record() as calls:
        y = torchlass.grouped_mm(x, weights.mT, offs=ends, bias=bias)
    assert went_to_torch(calls) == [False]
    assert_exact(y[100:], x[100:].double() @ weights[1].double().T + bias[1])


def test_an_epilogue_and_its_named_inputs_gradients(at_any_size, monkeypatch, tmp_path):
    monkeypatch.setenv("TORCH_EXTENSIONS_DIR", str(tmp_path))
    scaled = torchlass.Epilogue(
        "return x * gain * per_token;",
        derivative={
            "x": "return gain * per_token;",
            "gain": "return x * per_token;",
            "per_token": "return x * gain;",
        },
        row_vectors=["gain"],
        column_vectors=["per_token"],
    )
    leaves = [integers(*shape, grad=True) for shape in [(77, 8), (203, 8), (203,), (77,)]]
    x, weight, gain, per_token = leaves
    grad = integers(77, 203)
    with torchlass.record() as calls:
        y = torchlass.linear(x, weight, activation=scaled(gain=gain, per_token=per_token))
        found = y, *gradients(y, leaves, grad)
    assert went_to_torch(calls) == [True] * 4
    x, weight, gain, per_token = leaves = as_float64(*leaves)
    y = x @ weight.T * gain * per_token[:, None]
    for actual, exact in zip(found, (y, *gradients(y, leaves, grad)), strict=True):
        assert_exact(actual.detach(), exact.detach())


def test_record_and_strict_see_large_gemms_go_and_small_ones_stay(b200):
    x, weight = integers(2048, 2048, grad=True), integers(2048, 2048)
    with torchlass.record() as calls:
        torchlass.linear(x[:8], weight)
        y = torchlass.linear(x, weight)
        y.backward(weight, retain_graph=True)
    assert went_to_torch(calls) == [False, True, True] and "bound by arithmetic" in str(calls)
    with torchlass.flags(strict=True):
        torchlass.linear(x[:8], weight)
        for call in (lambda: torchlass.linear(x, weight), lambda: y.backward(weight)):
            with pytest.raises(RuntimeError, match=r"strict=True forbids .* capability 10\.0"):
                call()


def test_a_config_or_invariance_keeps_a_large_gemm(b200):
    x = integers(2048, 2048)
    with torchlass.record() as calls:
        torchlass.matmul(x, x.T, config=torchlass.configs(x, x.T)[0])
        with torchlass.flags(batch_invariant=True):
            torchlass.linear(x, x)
    assert went_to_torch(calls) == [False, False]


def test_float16_stays_while_torch_would_sum_in_it(b200):
    x = integers(2048, 2048, dtype=torch.float16)
    with torchlass.record() as calls:
        torchlass.linear(x, x)
        torch.backends.cuda.matmul.allow_fp16_accumulation = True
        try:
            torchlass.linear(x, x)
        finally:
            torch.backends.cuda.matmul.allow_fp16_accumulation = False
    assert went_to_torch(calls) == [True, False]


def test_a_converted_model_with_adapters(at_any_size):
    import peft

    config = peft.LoraConfig(
        target_modules=["fc1", "fc2", "gate", "up", "down"], init_lora_weights=False
    )
    stock = peft.get_peft_model(small_model("cuda"), config)
    ours = torchlass.convert(copy.deepcopy(stock))
    with torchlass.record() as calls:
        gemms = check_against_stock(ours, stock, on(tokens(4, 50, device="cuda")))
    assert gemms["adapted_gated"] and calls and all(went_to_torch(calls))


def test_explain_names_the_layers_that_go():
    layers = nn.Linear(4096, 14336, device="cuda"), nn.Linear(14336, 8, device="cuda")
    model = torchlass.convert(nn.Sequential(*layers).bfloat16())

    def rows():
        return [row for row in torchlass.explain(model) if "multiplied by torch" in row.outcome]

    with planning_for(B200):
        ((outcome, modules),) = rows()
        assert "from about 128 tokens" in outcome and modules == ["0"]
        with torchlass.flags(batch_invariant=True):
            assert not rows()
    with planning_for(A100):
        assert not rows()


def test_under_a_graph_and_a_compiler(at_any_size):
    x, up, down = integers(300, 16), integers(72, 16), integers(40, 72)

    def layer(x):
        return torchlass.mlp(x, up, down, activation="relu")

    with torchlass.record() as calls:
        compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")(x)
    assert went_to_torch(calls) == [True, True] and torch.equal(compiled, layer(x))
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = layer(x)
    x.copy_(integers(300, 16))
    graph.replay()
    assert_exact(y, (x.double() @ up.double().T).relu() @ down.double().T)


def test_tune_races_torch_off_hopper(monkeypatch):
    races, contest = [], tuning.run_contest

    def won_by_the_last(problem, choices, stopwatch):
        laps = contest(problem, choices, stopwatch)
        races.append((choices[-1], laps[-1] > 0))
        return [*laps[:-1], 0]

    monkeypatch.setattr(tuning, "run_contest", won_by_the_last)
    monkeypatch.setattr(tuning, "_winners", {})
    x, weight = integers(512, 264), integers(520, 264)
    with planning_for(A100), torchlass.flags(strict=False):
        with torchlass.tune(), torchlass.record() as calls:
            y = torchlass.linear(x, weight, activation="relu")
        assert races == [("torch", True)]
        assert [call.fallback for call in calls] == ["tune found torch's GEMM quicker"]
    assert_exact(y, (x.double() @ weight.double().T).relu())


def test_check_and_bench_keep_to_the_kernels(at_any_size):
    assert run_case(cases(300, 264, 72, "cuda")[0], torch.bfloat16, "cuda").ran_on == "portable"
    for row in layer_rows(2048, 2048, 2048, "bfloat16"):
        assert "portable" in row and row.endswith("(a call goes to torch)")
