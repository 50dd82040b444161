"""What the steps of an adaptation give."""

from typing import Literal, NamedTuple

from audoformer.core import memory
from audoformer.core.adapter import Adapter
from audoformer.core.evidence import Evidence
from audoformer.core.outputs import Outputs
from audoformer.core.verdict import Verdict
from audoformer.jobs.repair import Repair
from audoformer.runs.predictions import Decision


class Adapted(NamedTuple):
    """What fitting the head, and any fine-tuning, made of the repaired model."""

    kept: Literal["original", "head", "fine-tuned"]
    outputs: Outputs
    verdict: Verdict
    holdout_agreement: float


class Result(NamedTuple):
    """What the steps of an adaptation gave, in their order."""

    original: Outputs
    original_decision: Decision
    repair: Repair
    evidence: Evidence
    """What the adapter was fitted to."""
    adapter: Adapter
    adapted: Adapted
    earlier: memory.Memory | None
    """The remembered images of the chain's earlier runs."""

    @property
    def kept(self) -> str:
        """The summary's `kept`: the deepest change that the model has had."""
        if self.adapted.kept == "fine-tuned" or self.repair.kept == "original":
            return self.adapted.kept
        return self.repair.kept

    @property
    def has_new_features(self) -> bool:
        return self.kept not in ("original", "head")

    @property
    def remembered(self) -> memory.Memory | None:
        """The earlier images, unless the features have changed: two backbones' embeddings cannot be mixed."""
        return None if self.has_new_features else self.earlier
