"""Why the installed PyTorch cannot use this machine's NVIDIA card, and which install fixes that."""

import os
import re
import subprocess
import warnings
from typing import NamedTuple

import torch

from audoformer.errors import first_line

# By CUDA's major version, from NVIDIA's table of minor version compatibility.
_LEAST_DRIVER = {12: 525, 13: 580}
# PyTorch's builds for CUDA 12.6 have code for sm_50 to sm_90, and those for CUDA 13 start at sm_75.
_OLDEST_IN_CU126, _NEWEST_IN_CU126, _OLDEST_IN_CU130 = 50, 90, 75


class Card(NamedTuple):
    name: str
    driver: int | None = None
    capability: int | None = None
    """86 for sm_86."""


def card_problem(index: int = 0) -> str | None:
    """None if PyTorch can use the card, and also if there is none."""
    with warnings.catch_warnings(action="ignore"):  # PyTorch's own say less, and are not kept with the run
        if torch.cuda.is_available():
            return _missing_code(index) if index < torch.cuda.device_count() else None
    card = _listed_by_the_driver()
    if card is None or os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return None
    found = f"Found {card.name} with driver {card.driver}, but PyTorch {torch.__version__}"
    if torch.version.cuda is None:
        return f"{found} was built without CUDA. {_remedy(card)}"
    least = _LEAST_DRIVER.get(int(torch.version.cuda.partition(".")[0]), 0)
    if card.driver is not None and card.driver < least:
        return f"{found} needs driver {least} or newer. {_remedy(card)}"
    try:
        torch.cuda.init()
    except RuntimeError as error:
        return f"{found} cannot start CUDA ({first_line(error)})."
    return None


def _missing_code(index: int) -> str | None:
    major, minor = torch.cuda.get_device_capability(index)
    card = 10 * major + minor
    built = re.findall(r"(sm|compute)_(\d+)", " ".join(torch.cuda.get_arch_list()))  # none, for ROCm
    # Machine code runs on later cards of its own generation, and PTX on all later ones.
    if not built or any(int(n) <= card and (kind == "compute" or int(n) // 10 == major) for kind, n in built):
        return None
    name, codes = torch.cuda.get_device_name(index), ", ".join(f"sm_{n}" for kind, n in built if kind == "sm")
    return f"Found {name} (sm_{card}), but PyTorch {torch.__version__} has code only for {codes}. " + _remedy(
        Card(name, capability=card)
    )


def _remedy(card: Card) -> str:
    capability = card.capability or _OLDEST_IN_CU130
    if capability < _OLDEST_IN_CU126:
        return "No current build of PyTorch supports this card."
    old_driver = card.driver is not None and card.driver < _LEAST_DRIVER[13]
    cuda = 12 if capability < _OLDEST_IN_CU130 or (old_driver and capability <= _NEWEST_IN_CU126) else 13
    install = f"install the {'cu126' if cuda == 12 else 'cu130'} build of torch and torchvision"
    if card.driver is not None and card.driver < _LEAST_DRIVER[cuda]:
        install = f"update the driver to {_LEAST_DRIVER[cuda]} or newer, and {install}"
    return f"To use the card, {install}: pytorch.org/get-started/locally gives the command."


def _listed_by_the_driver() -> Card | None:
    # An old driver's tool refuses a query that asks for the capability.
    for fields in ("name,driver_version,compute_cap", "name,driver_version"):
        command = ["nvidia-smi", f"--query-gpu={fields}", "--format=csv,noheader"]
        try:
            listed = subprocess.run(command, capture_output=True, text=True, timeout=10).stdout
        except (OSError, subprocess.TimeoutExpired):
            return None
        if row := re.match(r"(.+), (\d{3,})\.[\d.]+(?:, (\d+)\.(\d))?", listed):
            return Card(row[1], int(row[2]), int(row[3] + row[4]) if row[3] else None)
    return None
