"""From a risk to a verdict, its reasons and a next step, in plain words."""

from typing import NamedTuple

from torch import Tensor

from audoformer.core.judge import Forecast, effective_classes

GOOD = "no sign of harm"
UNVERIFIED = "unverified"
HARM = "likely harm"
COLLAPSE = "collapse"

SMALL_RISK = 0.02
LARGE_RISK = 0.5
_LOSS = 0.02  # a smaller fall in accuracy does not count as harm
_FEW_REJECTED = 0.03
_DOUBT_PER_CHANGE = 0.4  # the difference of two estimates errs by up to this share of the changed predictions

_CHECK = "label some images with `review`"
_USE = f"Use the adapted model. To measure the gain, {_CHECK}."
_CHECK_FIRST = f"Before you use the adapted model, {_CHECK}."
_KEEP = (
    "Keep the original model. For a gain, adapt again with more images, or more evidence (--guide, --labels)."
)
_COLLAPSED = "The predictions collapsed: most of what the model knew is lost."


class Estimate(NamedTuple):
    """A model's accuracy, from 0 to 1. The range from `low` to `high` should hold it nine times in ten."""

    accuracy: float
    low: float
    high: float
    may_be_blind: bool
    """Whether nearly all the images get one class, which a model that cannot see them also gives."""


class Verdict(NamedTuple):
    verdict: str
    reasons: list[str]
    next_step: str

    @property
    def rank(self) -> int:
        """The lower, the better."""
        return (GOOD, UNVERIFIED, HARM, COLLAPSE).index(self.verdict)

    @property
    def is_harmful(self) -> bool:
        return self.verdict in (HARM, COLLAPSE)

    def rejecting(self, share: float) -> "Verdict":
        """The verdict if this share of the images gets no class, which no forecast covers."""
        if self.verdict != GOOD or share <= _FEW_REJECTED:
            return self
        reason = f"{share:.0%} of the images get no class, and some of them may have one."
        return Verdict(UNVERIFIED, [*self.reasons, reason], _CHECK_FIRST)


def verdict_on(forecast: Forecast, collapsed: bool = False, taken: bool = True) -> Verdict:
    """The verdict on a change to the head, by the judge's forecast. The change need not have been `taken`."""
    # Small risks are too rare in the judge's training for it to tell them apart.
    risk = "small" if forecast.risk <= SMALL_RISK else f"about {min(max(forecast.risk, 0.05), 0.95):.0%}"
    reason = f"The expected gain is {forecast.gain:+.1f} points, and the chance of losing over 2 is {risk}."
    if collapsed:
        return Verdict(COLLAPSE, [_COLLAPSED], _KEEP)
    if forecast.risk > LARGE_RISK:
        return Verdict(HARM, [reason], _KEEP)
    if not taken:
        return Verdict(
            UNVERIFIED, ["No change was worth its risk, so every prediction stays as it was."], _KEEP
        )
    if forecast.risk > SMALL_RISK:
        return Verdict(UNVERIFIED, [reason], _CHECK_FIRST)
    return Verdict(GOOD, [reason], _USE)


def verdict_between(before: Estimate, after: Estimate, old: Tensor, new: Tensor) -> Verdict:
    """The verdict on replacing any model by any other, from their estimates and their predicted classes.

    Only the images whose prediction changes can gain or lose, so the doubt grows with their share.
    """
    changed = float((old != new).float().mean())
    gain = min(max(after.accuracy - before.accuracy, -changed), changed)
    least = gain - _DOUBT_PER_CHANGE * changed
    most = min(gain + _DOUBT_PER_CHANGE * changed, max(after.high - before.low, gain), changed)
    reason = (
        f"{changed:.0%} of the predictions change. The expected gain is {100 * gain:+.0f} points, "
        f"and may be from {100 * least:+.0f} to {100 * most:+.0f}."
    )
    # A model that is collapsing is sure of itself, so its own estimate never clears it.
    lost_classes = bool(2 * effective_classes(new.bincount()) < effective_classes(old.bincount()))
    fell_into_one_class = after.may_be_blind and (lost_classes or changed > 0.5)
    lost_half = 2 * after.high < before.accuracy
    if fell_into_one_class or lost_half or (lost_classes and gain < 0):
        return Verdict(COLLAPSE, [_COLLAPSED], _KEEP)
    if most < -_LOSS:
        return Verdict(HARM, [reason], _KEEP)
    if least < -_LOSS or lost_classes:
        return Verdict(UNVERIFIED, [reason], _CHECK_FIRST)
    return Verdict(GOOD, [reason], _USE)


def verdict_on_renamed_groups() -> Verdict:
    reason = "A new head would give whole groups of similar images another class, and no label says so."
    return Verdict(UNVERIFIED, [reason], "Keep the original model, or adapt again with a few labels.")


def verdict_on_no_change() -> Verdict:
    """A harmless change that moves no prediction is no good news about the model."""
    return Verdict(UNVERIFIED, ["No prediction changed, so the model makes the same mistakes."], _KEEP)
