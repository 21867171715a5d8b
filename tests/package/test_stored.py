"""What the release 5fbdf23 stored. Never regenerate these files."""

import pickle
from pathlib import Path

import pytest
import torch

import torchlass
from examples.softcap import softcap

DATA = Path(__file__).parents[1] / "data"


def test_pickles_of_every_public_name_open():
    stored = pickle.loads((DATA / "public_names_v1.pkl").read_bytes())
    calls, epilogue, config = (stored.pop(name) for name in ("calls", "epilogue", "config"))
    assert len(stored) == 16
    assert all(value is getattr(torchlass, name) for name, value in stored.items())
    assert (calls[0].n, calls[0].dtype) == (4, "float32") and "ran on" in str(calls)
    assert str(config) == "hopper 128x192x64 pingpong cluster=2x1"
    # An exported program names an Epilogue by this digest.
    assert epilogue._family == softcap._family == "custom_7a4c454958cac1637c4c"


@pytest.mark.parametrize("level", ["operators", "primitives"])
def test_an_exported_program_runs(level, built):
    program = torch.export.load(DATA / f"exported_{level}_v1.pt2")
    (x,), _ = program.example_inputs
    with torch.no_grad():
        actual = program.module()(x)
    torch.testing.assert_close(
        actual, torch.load(DATA / "exported_output_v1.pt"), atol=0.01, rtol=0.01
    )
