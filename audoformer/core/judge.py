"""How likely a change to the model is to lose accuracy, and how much it should gain.

The labelling's own belief in a change is circular. So a second network reads that belief beside other signs,
and is trained on what really happened on data sets that the labelling network had not seen.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor, nn

from audoformer.core.features import OF_A_MODEL, SHARED, LabellingInputs, one_hot, standardised
from audoformer.core.propagation import Labelling

FIGURES = 27
"""The first signs; the others are means of the features."""
_SIGNS, _WIDTH = FIGURES + 2 * (2 * OF_A_MODEL + SHARED), 48


class Forecast(NamedTuple):
    risk: float
    """The probability of losing over two points, on these images or on later ones of every class."""
    gain: float
    """The expected gain on these images, in points."""
    changed: float = 0.0
    """The percent of the predictions that change."""


class Judge(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.Sequential(
            nn.Linear(_SIGNS, _WIDTH), nn.GELU(), nn.Linear(_WIDTH, _WIDTH), nn.GELU(), nn.Linear(_WIDTH, 2)
        )

    def forward(self, signs: Tensor) -> tuple[Tensor, Tensor]:
        """The risk's logit, and the gain."""
        risk, gain = self.layers(signs).unbind(dim=-1)
        return risk, 2 * signs[..., 0].sinh() + changed_percent(signs) * gain / 4

    def forecast(self, inputs: LabellingInputs, labelling: Labelling, logits: Tensor) -> Forecast:
        risk, gain = self(found := judge_inputs(inputs, labelling, logits))
        return Forecast(float(risk.sigmoid()), float(gain), float(changed_percent(found)))


def changed_percent(signs: Tensor) -> Tensor:
    return 100 * (signs[..., 1] / 4).square()


def effective_classes(counts: Tensor) -> Tensor:
    """The number of equally common classes that would have the entropy of these counts."""
    return torch.special.entr(counts / counts.sum().clamp(min=1e-12)).sum().exp()


def judge_inputs(inputs: LabellingInputs, labelling: Labelling, logits: Tensor) -> Tensor:
    """What is known without labels of a change from the `inputs`'s logits to these."""
    (count, classes), logits = logits.shape, standardised(logits)
    old, new = inputs.logits.argmax(dim=1), logits.argmax(dim=1)
    weights = labelling.known * (inputs.labels < 0)[:, None]
    weights = weights / weights.sum().clamp(min=1)
    beliefs, moved = labelling.probs * weights, one_hot(new, classes) - one_hot(old, classes)
    shares, gains = beliefs.sum(dim=0), (beliefs * moved).sum(dim=0)
    changed, was_right = weights[old != new].sum(), beliefs.gather(1, old[:, None]).sum()
    # A shift of a class's mean logit reaches the images of classes that are absent here too.
    change = logits - inputs.logits
    shifts, rarity = change.mean(dim=0), 1 / (1 + count * shares)
    labelled = inputs.labels >= 0
    # The labelling's last word on a labelled image is not told that image's own label.
    believed, guess = labelling.scores[-1].softmax(dim=1).max(dim=1)
    guessed = inputs.candidates.gather(1, guess[:, None])[:, 0] == inputs.labels
    old_right, new_right = ((labels == inputs.labels).sum() for labels in (old, new))
    on_labels = [
        old_right - labelled.sum() * was_right,
        new_right - old_right - labelled.sum() * gains.sum(),
        guessed.sum() - old_right,
        guessed.sum() - believed[labelled].sum(),
    ]
    figures = [
        (50 * gains.sum()).asinh(),
        4 * changed.sqrt(),
        gains.sum() / (changed + 1e-3),
        (gains.sum() * count / (changed * count + 1).sqrt()).asinh(),
        (changed * count).log1p() / 2,
        (50 * (gains * rarity).mean() * count).asinh(),
        (20 * (gains * rarity).amin() * count).asinh(),
        4 * (beliefs * (moved < 0)).sum().sqrt(),
        4 * was_right - 3,
        4 * beliefs.amax(dim=1).sum() - 3,
        *(6 * excess / (labelled.sum() + 5) for excess in on_labels),
        4 * (1 - labelling.known.mean()),
        3 * rarity.mean(),
        *(
            (effective_classes(counts) / classes).log() * 3 / math.log(classes + 3)
            for counts in (shares, old.bincount(), new.bincount())
        ),
        *(2 * inputs.spaces[0].coherence(labels).clamp(min=0) - 1 for labels in (old, new)),
        3 * shifts.square().mean().sqrt(),
        2 * shifts.amax(),
        4 * shifts @ shares,
        4 * shifts @ rarity / rarity.sum(),
        3 * (change - shifts).square().mean().sqrt(),
        4 * (shares - inputs.prior).abs().sum() / 2,
    ]
    # What the images look like on the whole, and what speaks for their new classes against the old.
    by_cell = torch.stack([beliefs, moved * weights / (changed + 0.01)]).flatten(1)
    cells = inputs.candidates + classes * torch.arange(count, device=logits.device)[:, None]
    pooled = by_cell[:, cells.flatten()] @ inputs.features.flatten(0, 1)
    return torch.cat([torch.stack(figures), pooled.flatten()])
