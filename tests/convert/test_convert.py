"""What convert and revert change, and what they leave alone."""

import copy
import functools
import inspect
import io
import pickle
import subprocess
import sys
import warnings
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, parametrize

import torchlass
from support.converting import (
    SMALL_MODEL_GEMMS,
    WIDTH,
    Gated,
    Mlp,
    forward_gemms,
    small_model,
    tokens,
)
from torchlass._runtime import routing

pytestmark = pytest.mark.filterwarnings("ignore:torchlass is running on torch's own ops")


def classes(model):
    return [type(module) for module in model.modules()]


def test_modules_parameters_ties_hooks_and_optimiser_state_stay():
    model = small_model(dtype=torch.float32)
    model[1].up.weight = model[0].fc1.weight
    stock = copy.deepcopy(model)
    fired = []
    model[0].register_forward_hook(lambda *_: fired.append("mlp"))
    model[2].register_forward_hook(lambda *_: fired.append("layer"))
    optimisers = {side: torch.optim.Adam(side.parameters()) for side in (model, stock)}
    x = tokens(dtype=torch.float32)

    def step():
        for side, optimiser in optimisers.items():
            optimiser.zero_grad()
            side(x).square().sum().backward()
            optimiser.step()

    step()
    objects = [*model.modules(), *model.parameters()]
    assert torchlass.convert(model) is model
    assert list(map(id, objects)) == list(map(id, [*model.modules(), *model.parameters()]))
    assert repr(model) == repr(stock)
    assert inspect.signature(model[0].forward) == inspect.signature(stock[0].forward)
    step()
    assert fired == ["mlp", "layer"] * 2
    assert list(model.state_dict()) == list(stock.state_dict())
    torch.testing.assert_close(model.state_dict(), stock.state_dict(), rtol=0, atol=0)


def test_twice_is_harmless_and_revert_undoes_it(reference_kernels):
    model = small_model()
    stock_classes = classes(model)
    converted_classes = classes(torchlass.convert(model))
    assert classes(torchlass.convert(model)) == converted_classes
    assert classes(torchlass.convert(small_model())) == converted_classes
    assert forward_gemms(model, tokens()) == SMALL_MODEL_GEMMS
    assert torchlass.revert(model) is model
    assert classes(model) == classes(torchlass.revert(model)) == stock_classes
    assert forward_gemms(model, tokens()) == {"torch": 6}


def test_a_layer_alone_can_be_converted():
    assert type(torchlass.convert(nn.Linear(2, 2))) is torchlass.Linear


def test_fuse_false_converts_only_the_layers(reference_kernels):
    assert forward_gemms(torchlass.convert(small_model(), fuse=False), tokens()) == {"plain": 6}


def test_the_filter_sees_each_layer_and_the_log_tells_all(reference_kernels, log):
    model, asked = small_model(), {}

    def is_wanted(module, name):
        asked[name] = module
        return name != "1.up"

    torchlass.convert(model, module_filter_fn=is_wanted)
    assert asked == {n: m for n, m in model.named_modules() if isinstance(m, nn.Linear)}
    assert forward_gemms(model, tokens()) == {"activation": 2, "plain": 3, "torch": 1}
    assert log.messages == [
        "converted: 0.fc1, 0.fc2, 1.gate, 1.down, 2",
        "fused as fc2(gelu(fc1)): 0",
        "fused as silu(gate): 1",
        "left to torch: `return self.down(self.act(self.gate(x) * self.scale) * self.up(x))`: 1",
        "skipped, as module_filter_fn refused it: 1.up",
    ]


def test_bad_input_is_named_and_changes_nothing():
    for function in (torchlass.convert, torchlass.revert):
        with pytest.raises(TypeError, match=r"takes an nn\.Module, got dict"):
            function({})
    model = small_model()
    with pytest.raises(TypeError, match="module_filter_fn must be a function"):
        torchlass.convert(model, module_filter_fn=["fc1"])
    with pytest.raises(KeyError):
        torchlass.convert(model, module_filter_fn=lambda _, name: {"0.fc1": True}[name])
    assert classes(model) == classes(small_model())


def test_subclasses_parametrised_layers_and_captured_forwards_are_skipped(log):
    model = nn.ModuleDict(
        {
            "subclass": type("Own", (nn.Linear,), {})(2, 2),
            "normed": parametrizations.weight_norm(nn.Linear(2, 2)),
            "captured": nn.Linear(2, 2),
        }
    )
    forwards = [model.captured.forward]
    model.captured.forward = lambda x: forwards[0](x)
    before = classes(model)
    assert classes(torchlass.convert(model)) == before
    for message, why in zip(
        log.messages[:3],
        ["is a subclass", "a parametrisation", "replaced its forward"],
        strict=True,
    ):
        assert message.startswith("skipped") and why in message


def test_revert_keeps_a_later_parametrisation():
    layer = parametrizations.weight_norm(torchlass.convert(nn.Linear(WIDTH, 3)))
    x = tokens(dtype=torch.float32)
    expected = layer(x)
    assert not isinstance(torchlass.revert(layer), torchlass.Linear)
    assert torch.equal(layer(x), expected)
    assert type(parametrize.remove_parametrizations(layer, "weight")) is nn.Linear


def saved_and_loaded(model):
    stored = io.BytesIO()
    torch.save(model, stored)
    assert b"torchlass._" not in stored.getvalue()
    return torch.load(io.BytesIO(stored.getvalue()), weights_only=False)


@pytest.mark.parametrize(
    "duplicate", [copy.deepcopy, saved_and_loaded, lambda m: pickle.loads(pickle.dumps(m))]
)
def test_a_copy_is_converted_and_independent(duplicate, reference_kernels):
    model = torchlass.convert(small_model(), module_filter_fn=lambda _, name: name != "0.fc2")
    model[1].owners = [model, model[1]]
    twin, x = duplicate(model), tokens()
    expected = model(x)
    assert classes(twin) == classes(model)
    assert twin[1].owners[0] is twin and twin[1].owners[1] is twin[1]
    nn.init.zeros_(model[1].gate.weight)
    assert torch.equal(twin(x), expected)
    assert forward_gemms(twin, x) == {"activation": 1, "gated": 1, "plain": 2, "torch": 1}


def test_a_deep_copy_keeps_to_the_models_own_state_methods():
    class Cached(Mlp):
        def __getstate__(self):
            return super().__getstate__() | {"cache": None}

    model = torchlass.convert(Cached())
    model.cache = "stale in a copy"
    assert type(model) is not Cached and copy.deepcopy(model).cache is None


def test_a_models_subclass_hook_does_not_see_the_fused_class():
    registry = {}

    class Registered(Mlp):
        def __init_subclass__(cls):
            registry[cls.__name__] = cls

    class Block(Registered):
        pass

    assert type(torchlass.convert(Block())) is not Block
    assert registry == {"Block": Block}


def test_a_shallow_copy_shares_its_layers():
    model = torchlass.convert(Gated())
    twin = copy.copy(model)
    assert type(twin) is type(model) and twin.up is model.up


def test_a_pickle_from_the_first_release_with_convert_opens(reference_kernels):
    stored = torch.load(Path(__file__).parents[1] / "data" / "converted_v1.pt", weights_only=False)
    assert forward_gemms(stored["model"], stored["input"]) == {"activation": 1, "plain": 1}
    torch.testing.assert_close(stored["model"](stored["input"]), stored["output"])


def test_a_model_on_the_meta_device(reference_kernels):
    with torch.device("meta"):
        model = torchlass.convert(small_model("meta"))
    assert model(tokens(device="meta")).shape == (4, 6, 13)
    real, x = torchlass.convert(small_model()), tokens()
    model.load_state_dict(real.state_dict(), assign=True)
    assert forward_gemms(model, x) == SMALL_MODEL_GEMMS
    assert torch.equal(model(x), real(x))


@pytest.mark.parametrize(("capability", "expected"), [((8, 0), 1), ((12, 0), 1), ((9, 0), 0)])
def test_an_untuned_gpu_is_warned_of_once(capability, expected, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda index: capability)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(routing, "_has_kernels", {})
    monkeypatch.setattr(routing, "_warns_of_untuned_gpus", False)
    routing._warn_untuned.cache_clear()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert routing._device_is_supported(0) and not caught
        for index in (0, 1):
            torchlass.convert(Mlp())
            # A call on that GPU asks this.
            assert routing._device_is_supported(index)
    assert len(caught) == expected
    assert all("tuned for compute capability 9.0" in str(w.message) for w in caught)


def test_importing_and_converting_start_nothing_heavy():
    script = (
        "import sys, torch, torchlass\n"
        "torchlass.convert(torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.GELU()))\n"
        "heavy = 'torch._dynamo torch.distributed.tensor triton transformers timm peft'.split()\n"
        "print([name for name in heavy if name in sys.modules], torch.cuda.is_initialized())\n"
    )
    root = Path(torchlass.__file__).parent.parent
    output = subprocess.check_output([sys.executable, "-c", script], cwd=root, text=True)
    assert output.strip() == "[] False"


def test_an_input_of_another_dtype_is_named(reference_kernels):
    model = torchlass.convert(small_model())
    with pytest.raises(
        RuntimeError, match=r"the weight must have the dtype Half to match the input"
    ):
        model(tokens(dtype=torch.float16))


@pytest.mark.parametrize(("owner", "name"), [(nn.functional, "linear"), (nn.Linear, "forward")])
def test_explain_names_a_patch_that_misses_the_layers(owner, name, monkeypatch):
    model, stock = torchlass.convert(small_model()), getattr(owner, name)
    assert "patch" not in str(torchlass.explain(model))
    monkeypatch.setattr(owner, name, functools.wraps(stock)(lambda *arguments: stock(*arguments)))
    assert f"{name}; revert" in str(torchlass.explain(model))
    assert "patch" not in str(torchlass.explain(torchlass.revert(model)))
