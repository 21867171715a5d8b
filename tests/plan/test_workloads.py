"""The benchmark's shapes."""

import itertools

import pytest
import torch

from benchmarks.drawn import KINDS, drawn_workloads
from benchmarks.workloads import Workload, load_workloads
from support.checking import H100
from torchlass._plan import cost_model
from torchlass._plan.candidates import refusal
from torchlass._runtime.native import binding
from torchlass._spec.problem import Problem


@pytest.fixture(autouse=True)
def without_memory(monkeypatch):
    def empty(self, *shape, scale=1):
        return torch.empty(shape, dtype=torch.bfloat16)

    monkeypatch.setattr(Workload, "normal", empty)


def test_a_draw_has_every_kind_and_layout_and_follows_its_seed():
    first, again, other = (
        list(itertools.islice(drawn_workloads(s, "bf16"), 300)) for s in (1, 1, 2)
    )
    assert first == again and len(set(first) & set(other)) < 30
    assert {workload.suite for workload in first} == set(KINDS)
    assert len({workload.op.partition(":")[0] for workload in first}) == 6


def test_the_operands_do_the_rows_work_and_have_a_config(built):
    tail = [workload for workload in load_workloads() if workload.suite == "tail"]
    for workload in [*tail, *itertools.islice(drawn_workloads(0, "bf16"), 300)]:
        ((a, b),) = workload.operand_sets(limit=1)
        assert a.size(-1) == b.size(-2) and 2 * a.numel() * b.size(-1) == workload.flops
        problem = Problem(*binding.matmul_problem(a, b))
        assert refusal(cost_model.choose(problem, H100), problem, H100) is None
