"""GPUs that are only described, from their makers' data sheets."""

import contextlib
import unittest.mock

from torchlass._plan import cost_model, planner
from torchlass._plan.device import DATA_CENTRE_CAPABILITIES
from torchlass._spec.problem import Device

from .checking import choosing


def _card(name, capability, sms, shared_kb):
    is_data_centre = capability in DATA_CENTRE_CAPABILITIES
    resident = (sms,), (2 * sms,)
    return Device(name, False, sms, resident, is_data_centre, 1, shared_kb * 1024, capability)


A100 = _card("A100", (8, 0), 108, 164)
L4 = _card("L4", (8, 9), 58, 100)
RTX_4090 = _card("RTX 4090", (8, 9), 128, 100)
RTX_5090 = _card("RTX 5090", (12, 0), 170, 100)
B200 = _card("B200", (10, 0), 148, 228)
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
