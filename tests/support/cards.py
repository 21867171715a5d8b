"""GPUs that are only described, from their makers' data sheets."""

import contextlib
import unittest.mock

from torchlass._plan import cost_model, planner
from torchlass._spec.problem import Device

from .checking import choosing


def _card(name, sms, shared_kb, is_data_centre):
    return Device(name, False, sms, ((sms,), (2 * sms,)), is_data_centre, 1, shared_kb * 1024)


A100 = _card("A100", 108, 164, True)
L4 = _card("L4", 58, 100, False)
RTX_4090 = _card("RTX 4090", 128, 100, False)
RTX_5090 = _card("RTX 5090", 170, 100, False)
B200 = _card("B200", 148, 228, True)
CARDS = [A100, L4, RTX_4090, RTX_5090, B200]


@contextlib.contextmanager
def planning_for(card):
    """Each GEMM on the GPU that is present gets the plan that it would get on `card`."""
    choose, lower = cost_model.choose, planner.lower
    with (
        unittest.mock.patch.object(planner, "lower", lambda *given: lower(*given[:2], card)),
        choosing(lambda problem, _, invariant: choose(problem, card, invariant)),
    ):
        yield
