"""What the steps of an adaptation give."""

from typing import Literal, NamedTuple

from audoformer.core import memory
from audoformer.core.adapter import Adapter, fit_of
from audoformer.core.evidence import Evidence
from audoformer.core.fitting import Fit
from audoformer.core.outputs import Outputs
from audoformer.core.verdict import Verdict
from audoformer.jobs.repair import Repair


class Features(NamedTuple):
    """The images as one version of the model sees them, and the head that was fitted to that."""

    outputs: Outputs
    evidence: Evidence
    """Those outputs as `adapter` was given them, with the guide's and the given labels."""
    adapter: Adapter

    @property
    def fit(self) -> Fit:
        return fit_of(self.adapter)


class Adapted(NamedTuple):
    """What fitting the head, and any fine-tuning, made of the model."""

    kept: Literal["original", "head", "fine-tuned"]
    outputs: Outputs
    verdict: Verdict | None
    """On these steps alone. A method that trains as it is told has none."""
    holdout_agreement: float
    notes: tuple[str, ...] = ()
    """Further reasons for the run's verdict, such as why fine-tuning was not kept."""


class Result(NamedTuple):
    original: Features
    """Of every image, or only of the first ones, which a kept repair was judged on."""
    repair: Repair
    repaired: Features
    """The same as `original` where no repair was kept."""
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
    def adapted_beside_original(self) -> Outputs:
        """The adapted model's outputs for the images of `original`."""
        count = len(self.original.outputs.logits)
        return self.adapted.outputs.map(lambda part: part[:count])

    @property
    def has_new_features(self) -> bool:
        return self.kept not in ("original", "head")

    @property
    def remembered(self) -> memory.Memory | None:
        """The earlier images, unless the features have changed: two backbones' embeddings cannot be mixed."""
        return None if self.has_new_features else self.earlier
