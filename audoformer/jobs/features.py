"""Embed a run's images with the model as it is, and fit a head to them. No image is embedded twice."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from audoformer.core.adapter import Adapter
from audoformer.core.evidence import Evidence
from audoformer.core.outputs import Outputs
from audoformer.core.space import NEIGHBOURS
from audoformer.data.image_set import ImageSet
from audoformer.errors import TrainingError
from audoformer.jobs.job import Job
from audoformer.jobs.result import Features
from audoformer.models.embedding.embed import embed
from audoformer.models.fingerprint import Fingerprint
from audoformer.models.head_update import head_inputs, head_outputs
from audoformer.models.network import AudoFormer
from audoformer.settings import Settings


@dataclass
class FeatureSource:
    """The embeddings of one version of the backbone. Ask for new images only while `model` is that version.

    Its methods take the `count` first images, which are a fair sample.
    """

    job: Job
    model: AudoFormer
    images: ImageSet
    class_shares: str | list[float]
    labels: Tensor
    """The labels that the user gave to train on."""
    from_guide: Mapping[str, Tensor]
    embeddings: Tensor
    """NaN for the images that have not been embedded yet."""
    fingerprint: Fingerprint | None
    """With one, new embeddings go to the disk cache."""
    _of_every_image: Features | None = field(default=None, init=False)

    def for_changed_backbone(self) -> "FeatureSource":
        return replace(self, embeddings=torch.full_like(self.embeddings, torch.nan), fingerprint=None)

    def outputs(self, count: int) -> Outputs:
        job = self.job
        missing = self.embeddings[:count, 0].isnan().nonzero()[:, 0]
        if len(missing):
            fingerprints = [self.fingerprint] if self.fingerprint else None
            batches = self.images.batches(missing)
            (new,) = embed([self.model], batches, job.settings, job.reporter, fingerprints)
            self.embeddings[missing] = new.to(job.device)
        outputs = head_outputs(self.model, self.embeddings[:count])
        if not (outputs.embeddings.isfinite().all() and outputs.logits.isfinite().all()):
            raise TrainingError("The model's output is not finite on these images. Try --precision fp32.")
        return outputs

    def features(self, count: int) -> Features:
        """Fit an `Adapter` to these images. The model itself does not get that head yet."""
        if count < len(self.images):
            return self._fit(count)
        if self._of_every_image is None:
            self._of_every_image = self._fit(count)
        return self._of_every_image

    def _fit(self, count: int) -> Features:
        job = self.job
        settings = job.settings
        # To the other methods, --neighbours means neighbours of their own.
        neighbours = settings.neighbours if settings.method == Settings.method else None
        adapter = Adapter(
            self.class_shares,
            settings.unknown,
            settings.seed,
            neighbours=neighbours or NEIGHBOURS,
            knn=job.backends["knn"],
        )
        outputs = self.outputs(count)
        from_guide = {name: table[:count] for name, table in self.from_guide.items()}
        evidence = Evidence(
            head_inputs(self.model, outputs), outputs.logits, self.labels[:count], **from_guide
        )
        return Features(outputs, evidence, adapter.fit(**evidence._asdict()))
