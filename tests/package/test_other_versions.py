"""Releases of torch, transformers and peft whose private parts are not the ones that we know."""

import copy
import importlib
import importlib.machinery
import subprocess
import sys
import textwrap
import zipfile
from pathlib import Path

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import torchlass
from support.converting import check_against_stock, on, small_model, tokens
from support.language_models import language_model, logits_on
from torchlass._runtime import import_hook

ROOT = Path(__file__).parents[2]


def run(script):
    command = [sys.executable, "-c", textwrap.dedent(script)]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result.stdout


@pytest.fixture
def failures():
    before = dict(import_hook.failures)
    yield
    import_hook.failures.clear()
    import_hook.failures.update(before)


@pytest.fixture(params=["folder", "zip"])
def library(request, tmp_path, monkeypatch, failures):
    """The names of two modules that have not been imported."""
    names = [f"{name}_in_{request.param}" for name in ("watched", "other")]
    with zipfile.ZipFile(tmp_path / "library.zip", "w") as archive:
        for name in names:
            archive.writestr(f"{name}.py", "value = 1")
        archive.extractall(tmp_path / "folder")
    monkeypatch.syspath_prepend(tmp_path / ("library.zip" if request.param == "zip" else "folder"))
    yield names
    for name in names:
        sys.modules.pop(name, None)


@pytest.mark.parametrize("is_imported", [False, True])
def test_a_failing_extension_breaks_no_import_and_is_explained(library, is_imported):
    (name, other), seen = library, []
    if is_imported:
        importlib.import_module(name)
    import_hook.when_imported(name, lambda module: module.gone)
    import_hook.when_imported(name, seen.append)
    assert importlib.util.find_spec(name)
    module = importlib.import_module(name)
    assert importlib.import_module(other).value == importlib.reload(module).value == 1
    assert seen == [module]
    assert type(module.__loader__) is type(sys.modules[other].__loader__)
    explanation = str(torchlass.explain(torchlass.convert(small_model())))
    assert f"support for {name}" in explanation and "'gone'" in explanation


def test_another_import_hook_still_sees_the_module(library, monkeypatch):
    asked = []

    class Finder:
        def find_spec(self, name, path=None, target=None):
            asked.append(name)

    finders = list(sys.meta_path)
    finders.insert(finders.index(importlib.machinery.PathFinder), Finder())
    monkeypatch.setattr(sys, "meta_path", finders)
    import_hook.when_imported(library[0], lambda module: asked.append(module.value))
    importlib.import_module(library[0])
    assert asked == [library[0], 1]


def test_without_torchs_private_names_every_call_goes_to_torch(built):
    output = run(
        """
        import sys, torch
        gone = {
            torch._C: ["_is_tracing", "_are_functorch_transforms_active", "DisableTorchFunction"],
            torch._C._autograd: ["_top_saved_tensors_default_hooks"],
            torch._C._functorch: ["is_batchedtensor", "is_legacy_batchedtensor"],
            torch.nn.modules.module: ["_global_forward_hooks"],
        }
        kept = [(m, name, vars(m).pop(name)) for m, names in gone.items() for name in names]
        import torchlass
        for module, name, value in kept:
            setattr(module, name, value)

        layers = torch.nn.Linear(8, 8), torch.nn.GELU(), torch.nn.Linear(8, 8)
        model, x = torch.nn.Sequential(*layers).bfloat16(), torch.randn(2, 8).bfloat16()
        expected = model(x)
        assert torch.equal(torchlass.convert(model)(x), expected)
        model(x).sum().backward()
        print(torchlass.explain(model))
        """
    )
    assert "unfused on torch's ops, as torch" in output and "(2(gelu(0))), as torch" in output
    assert "has no torch._C._are_functorch_transforms_active, " in output


def test_modules_that_have_lost_what_we_extend(built):
    output = run(
        """
        import sys, types, torch
        names = "torch.utils.flop_counter", "torch._functorch.partitioners", "torch._inductor.graph"
        sys.modules.update({name: types.ModuleType(name) for name in names})
        import torchlass
        print(torchlass.explain(torchlass.convert(torch.nn.Linear(8, 8))))
        """
    )
    assert output.count("without torchlass's support for torch.") == 3


def test_a_checkpoint_that_keeps_its_state_elsewhere(reference_kernels, failures):
    def pack(tensor):
        return tensor.detach()

    pack.__module__ = checkpoint.__module__
    ours = torchlass.convert(copy.deepcopy(stock := small_model()))
    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        assert not check_against_stock(ours, stock, on(tokens()))["torch"]
    assert "support for torch.utils.checkpoint" in str(torchlass.explain(ours))


def test_a_lora_layer_whose_code_is_not_known(reference_kernels, monkeypatch):
    import peft

    known = peft.tuners.lora.Linear.forward
    monkeypatch.setattr(peft.tuners.lora.Linear, "forward", lambda self, x: 2 * known(self, x))
    config = peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False)
    ours = peft.get_peft_model(torchlass.convert(language_model("llama")), config)
    check_against_stock(ours, torchlass.revert(copy.deepcopy(ours)), logits_on("cpu"))
    (row,) = [row for row in torchlass.explain(ours) if "code is not known" in row.outcome]
    assert all(name.endswith("q_proj") for name in row.modules)
