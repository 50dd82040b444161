"""SHOT++ (Liang et al., 2021): SHOT with a rotation task for the first half of the epochs, then MixMatch."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from audoformer.core.outputs import Outputs
from audoformer.data.sampling import Stream, generator
from audoformer.data.transfer import to_device
from audoformer.training.methods.base import Step
from audoformer.training.methods.losses import entropy
from audoformer.training.methods.shot import Shot

_ROTATION_WEIGHT = 0.6
_TEMPERATURE = 0.5
_MIXING_BETA = 0.75
_UNLABELLED_WEIGHT = 100.0


class ShotPlusPlus(Shot):
    name = "shot++"
    title = "SHOT++"
    needs_pixels = True
    _reads = ("alpha", "live_banks")

    def start(self) -> None:
        self.rotation_weight = nn.Parameter(torch.zeros(4, 2 * self.model.feature_width))
        self.rotation_bias = nn.Parameter(torch.zeros(4))
        self._first_mixing_epoch = self.settings.epochs - self.settings.epochs // 2

    def refresh(self, epoch: int, bank: Outputs) -> dict[str, float]:
        if epoch < self._first_mixing_epoch:
            return super().refresh(epoch, bank)
        if epoch == self._first_mixing_epoch:
            self.labels = confident_labels(bank.logits)
        return {"labelled_share": (self.labels >= 0).float().mean().item()}

    def losses(self, step: Step) -> dict[str, Tensor]:
        random = generator(self.settings.seed, Stream.STEP, step.number)
        mixing = step.progress >= self._first_mixing_epoch / self.settings.epochs
        return self._mixmatch_losses(step, random) if mixing else self._rotation_losses(step, random)

    def _rotation_losses(self, step: Step, random: np.random.Generator) -> dict[str, Tensor]:
        upright, images = step.forward(), step.pixels()
        turns = self._on_device(random.integers(0, 4, len(images)))
        turned = images
        for turn in (1, 2, 3):
            # A quarter turn of a rectangular input has to be squashed back into its shape.
            rotated = F.interpolate(images.rot90(turn, (2, 3)), images.shape[2:])
            turned = rotated.where((turns == turn)[:, None, None, None], turned)
        pairs = torch.cat([upright.features.detach(), step.forward(turned).features], dim=1)
        rotation = F.cross_entropy(F.linear(pairs, self.rotation_weight, self.rotation_bias), turns)
        terms = self.shot_losses(upright, step.indices)
        return terms | {"loss": terms["loss"] + _ROTATION_WEIGHT * rotation, "rotation": rotation}

    def _mixmatch_losses(self, step: Step, random: np.random.Generator) -> dict[str, Tensor]:
        images, labels = step.pixels(), self.labels[step.indices]
        with torch.no_grad():
            plain, jittered = (step.forward(view) for view in (images, self._jittered(images, random)))
        targets = mixmatch_targets(labels, [plain.logits, jittered.logits])
        partners = self._on_device(random.permutation(len(images)))
        share = random.beta(_MIXING_BETA, _MIXING_BETA)
        share = min(share, 1 - share)  # so that each row stays mostly itself
        logits = step.forward(images.lerp(images[partners], share)).logits
        labelled, unlabelled = mixmatch_terms(logits, targets.lerp(targets[partners], share), labels >= 0)
        start = self._first_mixing_epoch / self.settings.epochs
        weight = _UNLABELLED_WEIGHT * max(step.progress - start, 0) / (1 - start)
        return {"loss": labelled + weight * unlabelled, "labelled": labelled, "unlabelled": unlabelled}

    def _jittered(self, images: Tensor, random: np.random.Generator) -> Tensor:
        height, width = images.shape[2:]
        margin = min(height, width) // 8
        top, left = random.integers(0, 2 * margin, 2, endpoint=True).tolist()
        moved = F.pad(images, (margin,) * 4, "reflect")[..., top : top + height, left : left + width]
        return moved.flip(3) if self.settings.flip else moved

    def _on_device(self, values: np.ndarray) -> Tensor:
        return to_device(torch.from_numpy(values), self.device)


def confident_labels(logits: Tensor) -> Tensor:
    """The prediction for the surest images of each predicted class, and -1 for the rest.

    Every class keeps the same share: that of all images whose entropy is below the mean.
    """
    doubt, predicted = entropy(logits), logits.argmax(dim=1)
    sure = int((doubt < doubt.mean()).sum())
    labels = torch.full_like(predicted, -1)
    for label in predicted.unique().tolist():
        members = (predicted == label).nonzero()[:, 0]
        labels[members[doubt[members].argsort(stable=True)[: len(members) * sure // len(logits)]]] = label
    return labels


def mixmatch_targets(labels: Tensor, guesses: list[Tensor]) -> Tensor:
    """One-hot where there is a label, and elsewhere the sharpened mean of the guesses' softmaxes."""
    mean = torch.stack(guesses).softmax(dim=2).mean(dim=0)
    sharpened = F.normalize(mean ** (1 / _TEMPERATURE), p=1)
    one_hot = labels[:, None] == torch.arange(mean.shape[1], device=mean.device)
    return one_hot.float().where(labels[:, None] >= 0, sharpened)


def mixmatch_terms(logits: Tensor, targets: Tensor, labelled: Tensor) -> tuple[Tensor, Tensor]:
    """Cross-entropy over the labelled rows, and the mean squared error over the others."""
    cross_entropies = F.cross_entropy(logits, targets, reduction="none")
    errors = (logits.softmax(dim=1) - targets).square().mean(dim=1)
    return (
        (cross_entropies * labelled).sum() / labelled.sum().clamp(min=1),
        (errors * ~labelled).sum() / (~labelled).sum().clamp(min=1),
    )
