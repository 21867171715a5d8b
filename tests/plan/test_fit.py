"""Fitting the cost model, on the stored sweeps and on made-up times."""

import itertools
from pathlib import Path

import pytest
import torch

from benchmarks import fit
from support.checking import H100
from torchlass._plan.cost_model import ranked
from torchlass._spec.problem import Problem


@pytest.fixture
def sweep(monkeypatch):
    """Unaligned problems, in which the model's first choice is the slowest config."""
    monkeypatch.setattr(fit, "ITERATIONS", 100)
    shapes = []
    for m in (1000, 2000, 4000):
        problem = Problem(0, 1, m, 3001, 1001, a_aligned=False, out_aligned=False)
        times = {str(c): 50 - 2 * place for place, c in enumerate(ranked(problem, H100)[:8])}
        shapes.append({"device": H100, "problem": problem, "us": times})
    return fit.Sweep(shapes)


def stored(sweep):
    return sweep.corrections(fit.stored_weights())


def fitted(sweep, only):
    return fit.fit(sweep, torch.ones(sweep.shapes, dtype=torch.bool), only)


@pytest.mark.parametrize(
    "file", sorted(Path(fit.__file__).parent.glob("sweeps/*.xz")), ids=lambda f: f.name
)
def test_the_model_picks_near_the_best_of_each_stored_sweep(file):
    sweep = fit.Sweep(fit.read_sweeps([file]))
    assert sweep.shapes > 50 and sweep.regret(stored(sweep)).mean() < 0.03


@pytest.mark.parametrize("name", ["sweep.jsonl", "sweep.jsonl.xz"])
def test_a_sweep_can_be_added_to(name, tmp_path):
    for number in range(2):
        with fit.open_sweep(tmp_path / name, "at") as file:
            print(f'{{"us": {number}}}', file=file)
    assert fit.read_sweeps([tmp_path / name]) == [{"us": 0}, {"us": 1}]


def test_a_fit_improves_the_choice(sweep):
    assert sweep.regret(fitted(sweep, "")).mean() < sweep.regret(stored(sweep)).mean() / 2


def test_only_the_corrections_asked_for_change(sweep, monkeypatch):
    none_zero = {name: [w + 0.01 for w in row] for name, row in fit.stored_weights().items()}
    monkeypatch.setattr(fit, "stored_weights", lambda: none_zero)
    changed = (fitted(sweep, "ragged") != stored(sweep)).any(1).tolist()
    assert changed == [name.startswith("ragged") for name in sweep.names]


def test_a_functor_changes_no_term_of_the_main_loop():
    problem = Problem(0, 1, 512, 512, 512, family="gated", outputs=3)
    sweep = fit.Sweep(
        [{"device": H100, "problem": problem, "us": {str(ranked(problem, H100)[0]): 9}}]
    )
    of_functor = sweep.may_correct()[[name.startswith("with ") for name in sweep.names]].any(0)
    assert set(itertools.compress(sweep.terms, of_functor)) == {"launch", "epilogue", "write"}


def test_aligning_an_operand_costs_the_same_under_every_config(sweep):
    corrections = (sweep.features @ fitted(sweep, ""))[:, sweep.terms.index("align")]
    assert len(corrections.unique()) == 1
