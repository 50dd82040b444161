"""Why the installed PyTorch cannot use this machine's NVIDIA card, and which install fixes that."""

import functools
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
    """Why PyTorch cannot use this card. It is None if PyTorch can, and also if there is no card."""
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
    """The problem, if PyTorch was built with no code that this card can run."""
    major, minor = torch.cuda.get_device_capability(index)
    capability = 10 * major + minor
    targets = " ".join(torch.cuda.get_arch_list())
    machine_code = [int(number) for number in re.findall(r"sm_(\d+)", targets)]
    ptx = [int(number) for number in re.findall(r"compute_(\d+)", targets)]
    if not machine_code and not ptx:  # a build for ROCm
        return None
    # Machine code runs on later cards of its own generation, and PTX on all later ones.
    if any(10 * major <= target <= capability for target in machine_code):
        return None
    if any(target <= capability for target in ptx):
        return None
    name = torch.cuda.get_device_name(index)
    codes = ", ".join(f"sm_{target}" for target in machine_code)
    remedy = _remedy(Card(name, capability=capability))
    return (
        f"Found {name} (sm_{capability}), but PyTorch {torch.__version__} has code only for {codes}. {remedy}"
    )


def _remedy(card: Card) -> str:
    """What to install so that PyTorch can use this card."""
    capability = card.capability or _OLDEST_IN_CU130
    if capability < _OLDEST_IN_CU126:
        return "No current build of PyTorch supports this card."
    has_old_driver = card.driver is not None and card.driver < _LEAST_DRIVER[13]
    if capability < _OLDEST_IN_CU130 or (has_old_driver and capability <= _NEWEST_IN_CU126):
        build, least_driver = "cu126", _LEAST_DRIVER[12]
    else:
        build, least_driver = "cu130", _LEAST_DRIVER[13]
    steps = f"install the {build} build of torch and torchvision"
    if card.driver is not None and card.driver < least_driver:
        steps = f"update the driver to {least_driver} or newer, and {steps}"
    return f"To use the card, {steps}: pytorch.org/get-started/locally gives the command."


@functools.cache  # a service calls `predict` for every image
def _listed_by_the_driver() -> Card | None:
    """The first card that nvidia-smi lists, if any."""
    # An old driver's tool refuses a query that asks for the capability.
    for fields in ("name,driver_version,compute_cap", "name,driver_version"):
        command = ["nvidia-smi", f"--query-gpu={fields}", "--format=csv,noheader"]
        try:
            listed = subprocess.run(command, capture_output=True, text=True, timeout=10).stdout
        except (OSError, subprocess.TimeoutExpired):
            return None
        row = re.match(r"(.+), (\d{3,})\.[\d.]+(?:, (\d+)\.(\d))?", listed)
        if row:
            name, driver, major, minor = row.groups()
            return Card(name, int(driver), int(major + minor) if major else None)
    return None
