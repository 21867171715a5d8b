"""GPUs that are only described, from their makers' data sheets."""

import contextlib

import pytest
import torch

import torchlass
from torchlass._plan.device import DATA_CENTRE_CAPABILITIES, described_as
from torchlass._spec.problem import Device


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
# For command lines.
BY_NAME = {card.name.replace(" ", ""): card for card in CARDS}

# A test then has both fixtures. The host reference plans nothing, so one card will do for it.
on_other_gpus = pytest.mark.parametrize(
    ("device", "other_gpu"),
    [
        pytest.param("cpu", L4, id="cpu"),
        *(pytest.param("cuda", x, id=name, marks=pytest.mark.gpu) for name, x in BY_NAME.items()),
    ],
    indirect=True,
)


def leaves_gemms_to_torch(card):
    """Those that are bound by arithmetic, since mma.sync has a fraction of its speed."""
    return card.capability[0] in (10, 11)


def can_stand_in(card):
    """Whether the GPU that is present, or else the host, has room for that card's launches."""
    if not torch.cuda.is_available():
        return True
    present = torch.cuda.get_device_properties(0)
    return present.shared_memory_per_multiprocessor >= card.sm_shared_bytes


@contextlib.contextmanager
def planning_for(card):
    """The GPU that is present gets the ways, plans and launches that `card` would."""
    if not can_stand_in(card):
        pytest.skip(f"this GPU has less shared memory than the {card.name}")
    with described_as(card):
        yield


@contextlib.contextmanager
def running_as(card):
    """The same, for a test that is strict only so far as `card` allows."""
    strict = False if leaves_gemms_to_torch(card) else None
    with planning_for(card), torchlass.flags(strict=strict):
        yield


def kernels_in(calls, card):
    """Those that `record` lists. None is Hopper's, and torch runs only what `card` leaves to it."""
    found = {call.config.kernel if call.config else "torch" for call in calls}
    assert "hopper" not in found and ("torch" not in found or leaves_gemms_to_torch(card)), calls
    return found
