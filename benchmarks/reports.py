"""The JSON that benchmarks.jobs and benchmarks.generation share, and benchmarks.plot draws."""

import json
from pathlib import Path
from typing import Any

import torch

from .model_zoo import DEVICE


def write_row(path: Path, section: str, name: str, sides: dict[str, Any]) -> None:
    """Replaces one whole row, so that its sides are always from one run.

    The file's other rows stay, unless they are from another device or release of torch.
    """
    device = torch.cuda.get_device_name() if DEVICE == "cuda" else "CPU"
    report: dict[str, Any] = {"device": device, "torch": torch.__version__}
    stored = json.loads(path.read_bytes()) if path.exists() else {}
    if report.items() <= stored.items():
        report = stored
    report.setdefault(section, {})[name] = sides
    path.write_text(json.dumps(report, indent=1) + "\n")
