"""What an adaptation writes about its images. Rows are in the listed order."""

import io
from pathlib import Path

import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from audoformer.core import health
from audoformer.core.adapter import Adapter, fit_of
from audoformer.core.outputs import Outputs
from audoformer.data.datasets import DatasetItem, item_picture
from audoformer.data.image_set import ImageSet
from audoformer.data.sampling import Stream, generator
from audoformer.models.network import AudoFormer
from audoformer.runs import review
from audoformer.runs.names import ANALYSIS, PREDICTIONS, REVIEW
from audoformer.runs.predictions import Decision, decide, prediction_rows, write_predictions
from audoformer.runs.storage import tensor_bytes

_DIGEST_BYTES = 8  # enough to notice a file that was replaced
_WITH_LIKELY_CLASSES = 1000  # of the drawn images


class TargetFiles:
    def __init__(
        self,
        images: ImageSet,
        model: AudoFormer,
        old: Decision,
        before: Outputs,
        after: Outputs,
        trained_on: Tensor,
    ) -> None:
        """`trained_on` marks the images whose true labels the model has been given."""
        self._images = images
        self._outputs = before, after
        self._decisions = old, decide(model, after)
        self._trained_on = trained_on
        self.predicted = old.labels, self._decisions[1].labels

    def files(
        self, adapter: Adapter, guide_logits: Tensor | None, combined: Tensor | None, seed: int
    ) -> dict[str, bytes]:
        images, order = self._images, torch.tensor(self._images.listed_order)
        guided = None if guide_logits is None else guide_logits.argmax(dim=1)
        further = {
            name: [[*images.classes, ""][at] for at in labels.cpu()[order].tolist()]
            for name, labels in (("guide_label", guided), ("combined_label", combined))
            if labels is not None
        }
        table = io.StringIO(newline="")
        write_predictions(
            table, prediction_rows(images, images.listed_order, self._decisions[1].rows(order)), further
        )

        changed = ((self.predicted[0] != self.predicted[1]) & ~self._trained_on).nonzero()[:, 0]
        drawn = changed[generator(seed, Stream.REVIEW).permutation(len(changed))]
        suggested = torch.as_tensor(adapter.suggest(review.SUGGESTED)).cpu()
        suggested = suggested[~self._trained_on[suggested]]
        offered, position = torch.cat([drawn[:_WITH_LIKELY_CLASSES], suggested]), order.argsort()
        analysis = {
            "labels": images.labels.where(~self._trained_on, -1)[order],
            "digests": torch.frombuffer(bytearray().join(images.digests), dtype=torch.uint8).view(
                len(images), -1
            )[order, :_DIGEST_BYTES],
            "trained_on": self._trained_on[order],
            "sampled": position[: health.SAMPLE],
            "review_order": position[drawn],
            "suggested": position[suggested],
            "likely_rows": position[offered],
            "likely_classes": self._likely_classes(offered, fit_of(adapter).probs),
            # The settings name files as they were typed, and `review` repeats them from anywhere.
            "working_folder": torch.tensor(list(bytes(Path.cwd())), dtype=torch.uint8),
        }
        for moment, outputs, decision in zip(
            ("before", "after"), self._outputs, self._decisions, strict=True
        ):
            analysis |= {
                f"predicted_{moment}": decision.labels[order],
                f"confidence_{moment}": decision.confidence[order],
                f"features_{moment}": F.normalize(outputs.features[: health.SAMPLE]).half(),
            }
        if (scores := self._decisions[1].unknown_scores) is not None:
            analysis["unknown_scores"] = scores[order]
        return {
            PREDICTIONS: table.getvalue().encode(errors="surrogateescape"),
            ANALYSIS: tensor_bytes(analysis),
            **self._review_files(drawn[: review.FIRST_DRAW].tolist(), suggested.tolist()),
        }

    def _likely_classes(self, rows: Tensor, probs: Tensor) -> Tensor:
        """By both models and all the evidence together."""
        votes = probs[rows.to(probs.device)].cpu()
        for outputs in self._outputs:
            votes += outputs.logits[rows.to(outputs.logits.device)].cpu().softmax(dim=1)
        return votes.topk(min(review.CHOICES, votes.shape[1])).indices

    def _review_files(self, drawn: list[int], suggested: list[int]) -> dict[str, bytes]:
        """A dataset's items have no files, so those that are to be labelled get one."""
        images, digest = self._images, self._images.digest()
        paths = {at: review.listed_path(images.name(at), digest) for at in drawn + suggested}
        kept, pictures = images.pixels and images.pixels.kept, {}
        for at, path in paths.items():
            if isinstance(source := images.sources[at], DatasetItem):
                index = torch.tensor([at])
                square = kept.get(index)[0].cpu().numpy() if kept and kept.has(index) else None
                picture = source.picture() if square is None else Image.fromarray(square)
                pictures[path] = item_picture(picture, images.digests[at])
        return {REVIEW: review.blank_file([paths[at] for at in drawn]), **pictures}
