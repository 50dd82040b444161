"""The format's version, and how what an earlier version stored becomes today's form."""

import re
from collections.abc import Mapping
from typing import Any

from torch import Tensor

from audoformer.errors import InputError

FORMAT_VERSION = 2


def require_known_format(content: Mapping[str, Any]) -> None:
    if content["format_version"] > FORMAT_VERSION:
        raise InputError(
            f"its format is version {content['format_version']}, and this release reads up to "
            f"{FORMAT_VERSION}. Upgrade AudoFormer."
        )


def upgraded_checkpoint(state: Mapping[str, Tensor], version: int) -> dict[str, Tensor]:
    if version > 1:
        return dict(state)
    upgraded = {}
    for name, tensor in state.items():
        if re.search(r"/aux_\w+$", name) and not tensor.any():  # zeros stood for an ADM that had not run
            continue
        name = re.sub(r"/tokens$", "/embeddings", name)
        name = re.sub(r"^method/(first_logits|settled)$", r"method/labelling/\1", name)
        if name == "method/shares":
            name = "method/class_prior"
            upgraded["method/labelling/class_prior"] = tensor
        upgraded[name] = tensor
    return upgraded
