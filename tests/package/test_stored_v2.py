"""What the release 60b6da4 stored, with its host reference's results. Never regenerate these."""

import io
import json
import pickle
import tarfile
import warnings
from pathlib import Path

import pytest
import torch
from torch.export.passes import move_to_device_pass
from torch.utils.flop_counter import FlopCounterMode

import torchlass
from examples.softcap import softcap
from support.converting import Gemms
from torchlass._plan import tuning, tuning_file

DATA = Path(__file__).parents[1] / "data"
# Each program is `case.grad mode.level.pt2`, and its results are beside it in a `.pt`.
with tarfile.open(DATA / "exports_v2.tar.xz") as archive:
    EXPORTS = {member.name: archive.extractfile(member).read() for member in archive}
PROGRAMS = [name.removesuffix(".pt2") for name in EXPORTS if name.endswith(".pt2")]
# All that a forward graph of that release can hold.
OPERATORS = """
activated_linear addmm cast_weights combine_slots experts feed_forward folded fp8_linears fp8_mlp
gemm gemm_fused grouped_mm head_loss_and_gradients head_losses head_losses_and_exponentials
hidden_to_fp8 linear linears matmul mlp norm normalize normed_linears packed_gemm packed_linear
packed_rows rope rotate rotated rotated_linears rows_by_expert scaled_gemm scaled_linear to_fp8
token_losses unpack
"""


@pytest.fixture
def device(device, request):
    """The programs hold operators that only Hopper has."""
    if device == "cuda":
        request.getfixturevalue("hopper")
    return device


def assert_near(found, expected, name, tolerance=2**-6):
    """Today's kernels may round at other points."""
    assert (found.dtype, found.shape) == (expected.dtype, expected.shape), name
    error = (found.detach().cpu().double() - expected.double()).norm()
    assert error <= tolerance * expected.double().norm(), name


def test_pickles_of_every_public_name_open():
    stored = pickle.loads((DATA / "public_names_v2.pkl").read_bytes())
    calls, epilogue, config = (stored.pop(name) for name in ("calls", "epilogue", "config"))
    assert len(stored) == 25
    assert all(value is getattr(torchlass, name) for name, value in stored.items())
    assert [(call.m, call.n, call.k) for call in calls] == [
        (2, 4, 3),
        (512, 768, 256),
        (1, 768, 256),
    ]
    assert calls[1].config == config and str(config) == "hopper 128x192x64 pingpong cluster=2x1"
    assert all(text in str(calls) for text in ("on the cpu device", "normed 8x16x64 direct"))
    assert epilogue._family == softcap._family


@pytest.mark.parametrize(
    ("option", "gemms", "norms"),
    [
        ("default", {"gated": 1, "plain": 2}, 1),
        ("unfused", {"plain": 4}, 0),
        # The filter refused the last layer, and the MLP's.
        ("filtered", {"torch": 2}, 1),
        ("fp8", {"fp8": 2, "plain": 1}, None),
    ],
)
def test_a_converted_model_keeps_its_option(option, gemms, norms, device):
    stored = torch.load(DATA / "converted_v2.pt", weights_only=False)[option]
    model = stored["model"].to(device)
    # Otherwise so few tokens would stay in 16 bits.
    with torchlass.flags(batch_invariant=option == "fp8"), Gemms() as ran:
        output = model(stored["input"].to(device))
    assert_near(output, stored["output"], option)
    assert {name: ran.counts[name] for name in gemms} == gemms
    assert ran.counts["torch"] == gemms.get("torch", 0)
    assert norms in (None, ran.passes["normalize"])


def test_a_language_model_still_keeps_no_logits(device):
    stored = torch.load(DATA / "converted_without_logits_v2.pt", weights_only=False)
    with Gemms() as ran:
        output = stored["model"].to(device)(**{k: v.to(device) for k, v in stored["batch"].items()})
    assert output.logits is None and ran.counts["fused loss"] == 1
    assert_near(output.loss, stored["loss"], "the loss", 2**-8)


def test_a_tuning_file_loads_with_no_warning_and_keeps_its_entries(tmp_path, monkeypatch):
    monkeypatch.setattr(tuning, "_winners", {})
    text, path = (DATA / "tuning_v2.json").read_text(), tmp_path / "winners.json"
    path.write_text(text)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        with torchlass.tune(path):
            pass
    ((gpu, entries),) = json.loads(text)["gpus"].items()
    # The other six are of families that are retired.
    used = [entry for entry in entries if entry["family"] in ("linear", "linears", "gated")]
    assert {(key[0], key[1].family, str(config)) for key, config in tuning._winners.items()} == {
        (gpu, entry["family"], entry["config"]) for entry in used
    }
    tuning_file.save(path, tuning._winners)
    saved = json.loads(path.read_text())["gpus"][gpu]
    assert (len(used), len(entries)) == (3, 9) and saved == [x | {"segments": 1} for x in entries]


def test_the_programs_hold_every_operator():
    programs = b"".join(EXPORTS.values())
    for name in OPERATORS.split():
        assert f"torch.ops.torchlass.{name}.default".encode() in programs, name
    for family in ("weighting", "weighting_float", "normed_gated"):
        assert f'"as_string": "{family}"'.encode() in programs, family


def load_program(name, device):
    """With its input, and what it gave."""
    program = torch.export.load(io.BytesIO(EXPORTS[f"{name}.pt2"]))
    (x,), _ = program.example_inputs
    if device != "cpu":
        program = move_to_device_pass(program, torch.empty(0, device=device).device)
    return program, x.detach().to(device), torch.load(io.BytesIO(EXPORTS[f"{name}.pt"]))


def run_program(name, program, x):
    """Returns its module too."""
    module = program.module()
    with torch.autocast(x.device.type, torch.bfloat16, name.startswith("autocast")):
        return module, module(x)


@pytest.mark.parametrize("name", PROGRAMS)
def test_an_exported_program_gives_its_results(name, device):
    program, x, expected = load_program(name, device)
    trains = "gradients" in expected
    with torch.set_grad_enabled(trains), Gemms() as ran:
        module, outputs = run_program(name, program, x.requires_grad_(trains))
    assert not ran.counts["torch"]
    for index, pair in enumerate(zip(outputs, expected["outputs"], strict=True)):
        assert_near(*pair, f"output {index}")
    if not trains:
        return
    outputs = [y for y in outputs if y.requires_grad]
    grads = [torch.linspace(-1, 2, y.numel()).view(y.shape).to(y) for y in outputs]
    torch.autograd.backward(outputs, grads)
    leaves = {"input": x, **dict(module.named_parameters())}
    assert leaves.keys() == expected["gradients"].keys()
    for key, gradient in expected["gradients"].items():
        assert_near(leaves[key].grad, gradient, key, 2**-5)


@pytest.mark.parametrize(
    "name",
    [
        "qwen3.grad.training",
        "qwen3.grad.decomposed",
        "rotated.grad.training",
        "kept_for_backward.no_grad.training",
        "gemma3_token.no_grad.training",
        "packed_rows.no_grad.training",
    ],
)
@pytest.mark.parametrize("tool", ["decomposed", "compiled"])
@torch.no_grad()
def test_retired_operators_can_be_traced_again(name, tool, device):
    program, x, expected = load_program(name, device)
    if tool == "decomposed":
        module = program.run_decompositions().module()
    else:
        torch.compiler.reset()
        module = torch.compile(program.module(), fullgraph=True, backend="aot_eager")
    for index, pair in enumerate(zip(module(x), expected["outputs"], strict=True)):
        assert_near(*pair, f"output {index}")


def test_the_flops_of_retired_families_are_counted(reference_kernels):
    program, x, _ = load_program("folded.grad.decomposed", "cpu")
    with torch.no_grad(), FlopCounterMode(display=False) as counter:
        program.module()(x)
    weights = [weight for weight in program.parameters() if weight.dim() == 2]
    assert counter.get_total_flops() == 2 * x[..., 0].numel() * sum(map(torch.numel, weights))
