"""The judge: a network that forecasts what a change to the model gains, and how likely it is to lose.

The labelling's own belief in a change is circular, since the change was fitted to those labels. So the judge
reads that belief beside other statistics. It was trained on what really happened on data sets that the
labelling network had not seen. As in `features`, the constants scale each input to a range of a few units.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor, nn

from audoformer.core.features import FEATURES, LabellingInputs, one_hot, standardised
from audoformer.core.propagation import Labelling

_WIDTH = 48
MOST_IMAGES = 3000
"""The largest real target on which the judge was checked. A larger one counts as no stronger evidence."""

STATISTICS = (
    # What the labelling expects of the change.
    "expected_gain",
    "changed_share",
    "gain_per_change",
    "gain_significance",
    "changed_count",
    "mean_class_gain",
    "worst_class_gain",
    "expected_new_errors",
    "expected_old_accuracy",
    "labelling_confidence",
    # How those expectations fare on the true labels.
    "labelled_old_accuracy_surplus",
    "labelled_gain_surplus",
    "labelled_labelling_lead",
    "labelled_confidence_surplus",
    # How the images are spread over the classes.
    "unknown_share",
    "class_rarity",
    "labelling_classes_in_use",
    "old_classes_in_use",
    "new_classes_in_use",
    "old_coherence",
    "new_coherence",
    # How the logits move.
    "shift_size",
    "largest_shift",
    "shift_of_common_classes",
    "shift_of_rare_classes",
    "change_beyond_shift",
    "distance_from_prior",
)
JUDGE_INPUTS = (
    *STATISTICS,
    *(f"mean.{name}" for name in FEATURES),
    *(f"new_less_old.{name}" for name in FEATURES),
)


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
            nn.Linear(len(JUDGE_INPUTS), _WIDTH),
            nn.GELU(),
            nn.Linear(_WIDTH, _WIDTH),
            nn.GELU(),
            nn.Linear(_WIDTH, 2),
        )

    def forward(self, values: Tensor) -> tuple[Tensor, Tensor]:
        """The risk's logit and the gain in points, from the [..., len(JUDGE_INPUTS)] `values`.

        The gain is the labelling's own estimate, plus a correction that grows with the share that changes.
        """
        risk, correction = self.layers(values).unbind(dim=-1)
        expected_gain = 2 * values[..., STATISTICS.index("expected_gain")].sinh()
        return risk, expected_gain + changed_percent(values) * correction / 4

    def forecast(self, inputs: LabellingInputs, labelling: Labelling, logits: Tensor) -> Forecast:
        """What to expect if `logits` replace the model's own."""
        values = judge_inputs(inputs, labelling, logits)
        risk, gain = self(values)
        return Forecast(float(risk.sigmoid()), float(gain), float(changed_percent(values)))


def changed_percent(values: Tensor) -> Tensor:
    """The percent of the predictions that change, read back from the judge's inputs."""
    return 100 * (values[..., STATISTICS.index("changed_share")] / 4).square()


def effective_classes(counts: Tensor) -> Tensor:
    """The number of equally common classes that would have the entropy of these counts."""
    return torch.special.entr(counts / counts.sum().clamp(min=1e-12)).sum().exp()


def judge_inputs(inputs: LabellingInputs, labelling: Labelling, logits: Tensor) -> Tensor:
    """The `JUDGE_INPUTS` for a change from the model's own logits to `logits`."""
    count, classes = logits.shape
    logits = standardised(logits)
    old = inputs.logits.argmax(dim=1)
    new = logits.argmax(dim=1)
    moves = one_hot(new, classes) - one_hot(old, classes)

    # Expectations are means over the images that have a class and no true label.
    image_weights = labelling.known * (inputs.labels < 0)[:, None]
    image_weights = image_weights / image_weights.sum().clamp(min=1)
    beliefs = labelling.probs * image_weights
    class_shares = beliefs.sum(dim=0)
    class_gains = (beliefs * moves).sum(dim=0)
    gain = class_gains.sum()
    changed = image_weights[old != new].sum()
    old_accuracy = beliefs.gather(1, old[:, None]).sum()

    rarity = 1 / (1 + count * class_shares)
    gains_within_class = class_gains * count * rarity
    bounded_count = min(count, MOST_IMAGES)
    # A shift of a class's mean logit also reaches later images, of classes that are absent here.
    change = logits - inputs.logits
    shifts = change.mean(dim=0)

    def classes_in_use(counts: Tensor) -> Tensor:
        return (effective_classes(counts) / classes).log() * 3 / math.log(classes + 3)

    statistics = {
        "expected_gain": (50 * gain).asinh(),
        "changed_share": 4 * changed.sqrt(),
        "gain_per_change": gain / (changed + 1e-3),
        "gain_significance": (gain * bounded_count / (changed * bounded_count + 1).sqrt()).asinh(),
        "changed_count": (changed * bounded_count).log1p() / 2,
        "mean_class_gain": (50 * gains_within_class.mean()).asinh(),
        "worst_class_gain": (20 * gains_within_class.amin()).asinh(),
        "expected_new_errors": 4 * (beliefs * (moves < 0)).sum().sqrt(),
        "expected_old_accuracy": 4 * old_accuracy - 3,
        "labelling_confidence": 4 * beliefs.amax(dim=1).sum() - 3,
        **_checks_on_true_labels(inputs, labelling, new, old_accuracy, gain),
        "unknown_share": 4 * (1 - labelling.known.mean()),
        "class_rarity": 3 * rarity.mean(),
        "labelling_classes_in_use": classes_in_use(class_shares),
        "old_classes_in_use": classes_in_use(old.bincount()),
        "new_classes_in_use": classes_in_use(new.bincount()),
        "old_coherence": 2 * inputs.spaces[0].coherence(old).clamp(min=0) - 1,
        "new_coherence": 2 * inputs.spaces[0].coherence(new).clamp(min=0) - 1,
        "shift_size": 3 * shifts.square().mean().sqrt(),
        "largest_shift": 2 * shifts.amax(),
        "shift_of_common_classes": 4 * shifts @ class_shares,
        "shift_of_rare_classes": 4 * shifts @ rarity / rarity.sum(),
        "change_beyond_shift": 3 * (change - shifts).square().mean().sqrt(),
        "distance_from_prior": 2 * (class_shares - inputs.prior).abs().sum(),
    }

    def pooled_features(weights: Tensor) -> Tensor:
        return weights.gather(1, inputs.candidates).flatten() @ inputs.features.flatten(0, 1)

    return torch.cat(
        [
            torch.stack([statistics[name] for name in STATISTICS]),
            pooled_features(beliefs),
            pooled_features(moves * image_weights / (changed + 0.01)),
        ]
    )


def _checks_on_true_labels(
    inputs: LabellingInputs, labelling: Labelling, new: Tensor, old_accuracy: Tensor, gain: Tensor
) -> dict[str, Tensor]:
    """How many more labelled images are right than expected, as shares that shrink to 0 with few labels."""
    labelled = inputs.labels >= 0
    label_count = labelled.sum()
    # These are leave-one-out predictions.
    confidence, best_candidate = labelling.scores[-1].softmax(dim=1).max(dim=1, keepdim=True)
    predicted = inputs.candidates.gather(1, best_candidate)[:, 0]

    old_right = (inputs.logits.argmax(dim=1) == inputs.labels).sum()
    new_right = (new == inputs.labels).sum()
    labelling_right = (predicted == inputs.labels).sum()
    surpluses = {
        "labelled_old_accuracy_surplus": old_right - label_count * old_accuracy,
        "labelled_gain_surplus": new_right - old_right - label_count * gain,
        "labelled_labelling_lead": labelling_right - old_right,
        "labelled_confidence_surplus": labelling_right - confidence[labelled].sum(),
    }
    return {name: 6 * surplus / (label_count + 5) for name, surplus in surpluses.items()}
