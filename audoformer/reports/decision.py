"""The top of an adaptation's report: whether to use the adapted model, why, and what to do next."""

import math
from typing import NamedTuple

from audoformer.core.verdict import GOOD, UNVERIFIED
from audoformer.reports.checking import Check
from audoformer.reports.stored_run import StoredRun

_AFTER_PROOF = {
    "better": "Classify with `predict`, or write the model in its original form with `export`.",
    "worse": "Go on with the original model, whose files are unchanged.",
    "same": "Adapt again with more evidence (--guide, --labels).",
}


class Decision(NamedTuple):
    headline: str
    tone: str
    """"good", "doubtful" or "bad", which is the colour of its box."""
    next_step: str
    is_settled: bool
    """Whether more labels could add nothing to the comparison of the two models."""
    rests_on_verdict: bool = False
    """Whether the run's own verdict, which uses no labels, is all that it rests on."""


def decide(run: StoredRun, check: Check | None) -> Decision:
    """Labels decide where there are enough of them, and otherwise the run's verdict does."""
    health = run.summary.health or {}
    next_step = health.get("next_step", "")
    if run.summary.kept == "original":
        return Decision("Keep the original model: adapting was too risky", "bad", next_step, True, True)
    if run.summary.changed_predictions == 0:
        # The run's own step may be to use the adapted model, which would read as a gain.
        return Decision(
            "Nothing gained: this run changed no prediction", "doubtful", _AFTER_PROOF["same"], True
        )

    advice, tone = "Use the adapted model", "good"
    if health.get("warning"):  # a model can be better than it was, and still not accurate enough
        advice, tone = "Prefer the adapted model, but do not rely on it", "doubtful"
    proof = _proof(run, check)
    if proof == "better":
        return Decision(f"{advice}: by your labels it is better", tone, _AFTER_PROOF[proof], True)
    if proof == "worse":
        headline = "Keep the original model: by your labels the adapted one is worse"
        return Decision(headline, "bad", _AFTER_PROOF[proof], True)
    if proof == "same":
        headline = "Nothing gained: by your labels both models are equally accurate"
        return Decision(headline, "doubtful", _AFTER_PROOF[proof], True)

    verdict = health["verdict"]
    if verdict == GOOD:
        return Decision(f"{advice}: {verdict}", tone, next_step, False, True)
    if verdict == UNVERIFIED:
        return Decision(
            f"Check the adapted model before you use it: it is {verdict}", "doubtful", next_step, False, True
        )
    return Decision(f"Keep the original model: {verdict}", "bad", next_step, False, True)


def _proof(run: StoredRun, check: Check | None) -> str | None:
    """What labels show of the adapted model: "better", "worse", "same", or None if they do not tell."""
    if check and check.labelled and check.verdict != "undecided":
        return check.verdict
    is_labelled = run.labels >= 0
    if not is_labelled.any():
        return None
    wins = int((is_labelled & (run.after == run.labels) & (run.before != run.labels)).sum())
    losses = int((is_labelled & (run.before == run.labels) & (run.after != run.labels)).sum())
    if wins < losses:  # any measured loss counts, since keeping the original is safe
        return "worse"
    if is_labelled[run.review_order].all():
        return "better" if wins > losses else "same"
    # With only some images labelled, the lead must be over two standard errors of a sign test.
    return "better" if wins - losses > 2 * math.sqrt(wins + losses) else None
