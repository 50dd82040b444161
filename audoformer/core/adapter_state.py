"""All that a fitted `Adapter` holds."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor

from audoformer.core.head import HeadUpdate
from audoformer.core.later_images import GuideHead
from audoformer.core.memory import Memory
from audoformer.core.sample import Options
from audoformer.core.suggestions import Pool
from audoformer.core.unknown import Detector


class Results(NamedTuple):
    """What the public methods need of a `Fit`. The rows are the remembered images and the last batch."""

    head: HeadUpdate
    guide_head: GuideHead | None
    detector: Detector | None
    """Only with `unknown`."""
    probs: Tensor
    unknown_scores: Tensor
    labels: Tensor
    pool: Pool
    health: dict[str, Any]


@dataclass
class AdapterState:
    options: Options
    """The parameters as they were at the last `fit` or `partial_fit`."""
    memory: Memory
    unlabelled: Tensor
    """For each row of the last batch, whether it came without a label."""
    gives_tensors: bool
    """Whether the last batch came as tensors, rather than as arrays."""
    results: Results | None = None
    """None until a result is read after `partial_fit`."""
