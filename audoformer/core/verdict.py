"""From what was measured to a verdict, its reasons and a next step, in plain words."""

import math
from typing import NamedTuple

GOOD, UNVERIFIED, HARM, COLLAPSE = "no sign of harm", "unverified", "likely harm", "collapse"

_COLLAPSE = 0.5  # of the effective number of classes: fewer left is a collapse
_COHERENCE_NOISE = 0.02  # a larger fall in coherence, beyond that of two images, is harm
_SPREADING = 1.1  # a skewed target whose effective classes grew by this factor was evened out by force
_COVERED = 0.8  # of the classes must have enough images, or the others may have suffered unseen
_FEW_CHANGES = 0.02  # of the predictions: so few cannot cost over two points
_CLEAR_NAMES = 0.9  # the naming margin under which groups were often found to have the wrong name
_REPLICATED = 0.62  # the agreement with fits on other images under which groups were often arbitrary
_PLAIN_NAMES = 1.5  # a margin that needs no replication, which small classes cannot give
_LITTLE_TO_LOSE = 0.65  # a model with this share of its predictions in overfull classes was under 35% right
_SIGNIFICANT = 2.0  # standard errors, in a sign test on the given labels

_KEEP = "Keep the original model, which is unchanged, unless a few labelled images favour this one."
_LABEL = "label review.csv and run `check`"


class Signs(NamedTuple):
    images: int
    """Near copies count once."""
    coverage: float
    """The share of the classes that have enough images."""
    changed: float
    effective_classes: tuple[float, float]
    """Before and after."""
    coherence_gain: float
    agreement_gain: float
    """The same, with no allowance for chance."""
    stated: bool
    """Whether the user stated the class shares."""
    skewed: bool
    """Whether equal shares were assumed of images that do not fit them."""
    bias: float
    """Under equal shares that fit, the least share of the original predictions that must be wrong."""
    naming_margin: float
    replicated: float
    guided: bool = False
    labelled: tuple[int, int] = (0, 0)
    """Of the given labels, how many only a fit on other images gets right, and only the original model."""


class Verdict(NamedTuple):
    verdict: str
    reasons: list[str]
    next_step: str

    @property
    def warning(self) -> str | None:
        return " ".join([*self.reasons, _KEEP]) if self.verdict in (HARM, COLLAPSE) else None


def judge(signs: Signs) -> Verdict:
    if alarm := _alarm(signs):
        return Verdict(alarm[0], [alarm[1]], f"Keep the original model, or {_LABEL} to be sure.")
    if signs.coverage < _COVERED:
        reason = (
            f"Only about {signs.coverage:.0%} of the classes have enough different images here, "
            "so nothing shows how the others fare."
        )
        return Verdict(UNVERIFIED, [reason], f"Add images of the other classes; to judge these, {_LABEL}.")
    if reasons := _assurances(signs):
        return Verdict(GOOD, reasons, f"Use the adapted model; to measure the gain, {_LABEL}.")
    guide = "" if signs.guided else ", or adapt again with --guide"
    return Verdict(UNVERIFIED, _doubts(signs), f"To settle it, {_LABEL}{guide}.")


def _alarm(signs: Signs) -> tuple[str, str] | None:
    old, new = signs.effective_classes
    if new < _COLLAPSE * old and not signs.stated:
        return COLLAPSE, f"The predictions collapsed, from about {old:.0f} classes to {new:.0f}."
    # Among few classes nearly all agreement is put down to chance, and coherence falls as errors are mended.
    gain = signs.coherence_gain if signs.coverage >= _COVERED else signs.agreement_gain
    if gain < -_COHERENCE_NOISE - 2 / signs.images:
        return HARM, "Adaptation probably did harm: similar images now get different classes more often."
    if signs.skewed and new > _SPREADING * old:
        return HARM, (
            "Adaptation may have done harm: it pulled the predictions towards equal class shares, which "
            "these images do not fit. The default method, with --class-shares auto, estimates them."
        )
    # A model that had collapsed on these images has no names to keep, and mending it raises the coherence.
    if signs.naming_margin < 0 and signs.changed > 0.5 and signs.coherence_gain < _COHERENCE_NOISE:
        return HARM, "Adaptation probably did harm: it gave most groups of images another class."
    return None


def _assurances(signs: Signs) -> list[str]:
    if signs.changed <= _FEW_CHANGES:
        return [f"Only {signs.changed:.1%} of the predictions changed, too few to do much harm."]
    won, lost = signs.labelled
    replicated = signs.replicated >= _REPLICATED
    if replicated and won - lost > _SIGNIFICANT * math.sqrt(won + lost):
        mended = f"Fits that had not seen them put {won} of your labelled images right, and {lost} wrong."
        return [mended, _replication(signs)]
    if signs.naming_margin >= (_CLEAR_NAMES if replicated else _PLAIN_NAMES):
        named = f"Taken as groups, the images clearly look like their new classes to {_witness(signs)}."
        return [named, _replication(signs)]
    if signs.bias >= _LITTLE_TO_LOSE and signs.coherence_gain > 0:
        return [
            "The original model crowded the images into a few classes, though they form as many groups "
            f"as there are classes. If those are equally common, it got at most {1 - signs.bias:.0%} right."
        ]
    return []


def _doubts(signs: Signs) -> list[str]:
    reasons = [f"{signs.changed:.0%} of the predictions changed."]
    if signs.naming_margin < _CLEAR_NAMES:
        reasons.append(
            f"Some groups of similar images look like more than one class to {_witness(signs)}, "
            "so a whole group may have the wrong name, or belong to no class."
        )
    if signs.replicated < _REPLICATED:
        reasons.append(_replication(signs, "only "))
    return reasons


def _replication(signs: Signs, only: str = "") -> str:
    return f"A fit on half of the images gives {only}{signs.replicated:.0%} of the other half the same class."


def _witness(signs: Signs) -> str:
    return "the original model and the guide" if signs.guided else "the original model"
