"""From a risk to a verdict, its reasons and a next step, in plain words."""

from typing import NamedTuple

from audoformer.core.judge import Forecast

GOOD, UNVERIFIED, HARM, COLLAPSE = "no sign of harm", "unverified", "likely harm", "collapse"
SMALL_RISK, LARGE_RISK = 0.02, 0.5
_FEW_REJECTED = 0.03

_CHECK = "label some images with `review`"
_MORE = "adapt again with more images, or more evidence (--guide, --labels)"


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
        """Where this share of the images gets no class. The judge knows nothing of that."""
        if self.verdict != GOOD or share <= _FEW_REJECTED:
            return self
        reason = f"{share:.0%} of the images get no class, and some of them may have one."
        return Verdict(UNVERIFIED, [*self.reasons, reason], f"Before you use the adapted model, {_CHECK}.")


def verdict_on(forecast: Forecast, collapsed: bool = False, taken: bool = True) -> Verdict:
    """A change that was not `taken` leaves every prediction as it was."""
    # Small risks are too rare in the judge's training for it to tell them apart.
    risk = "small" if forecast.risk <= SMALL_RISK else f"about {min(max(forecast.risk, 0.05), 0.95):.0%}"
    reason = f"The expected gain is {forecast.gain:+.1f} points, and the chance of losing over 2 is {risk}."
    keep = f"Keep the original model. For a gain, {_MORE}."
    if collapsed:
        return Verdict(COLLAPSE, ["The predictions collapsed: most of what the model knew is lost."], keep)
    if forecast.risk > LARGE_RISK:
        return Verdict(HARM, [reason], keep)
    if not taken:
        return Verdict(
            UNVERIFIED, ["No change was worth its risk, so every prediction stays as it was."], keep
        )
    if forecast.risk > SMALL_RISK:
        return Verdict(UNVERIFIED, [reason], f"Before you use the adapted model, {_CHECK}.")
    return Verdict(GOOD, [reason], f"Use the adapted model. To measure the gain, {_CHECK}.")
