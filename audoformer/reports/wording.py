"""The sentences about an adaptation that the terminal and the report share."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from audoformer.core.verdict import Verdict
    from audoformer.runs.results import Summary

_KEPT = {
    "original": "The run hands back the original model, unchanged.",
    "head": "The run hands back the model with a new head.",
    "renormalised": "The run hands back the model with new normalisation statistics.",
    "fine-tuned": "The run hands back a fine-tuned model.",
}
_GAIN_THAT_OVERRULES = 2
"""The measured gain, in points, above which a verdict of harm is taken to be wrong."""


def counted(count: int, noun: str) -> str:
    """As in "1 label" and "1,200 labels"."""
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"


def advice_by_labels(before: float, after: float, verdict: "Verdict") -> dict[str, object]:
    """The fields of `health` to replace where the measured accuracy contradicts the verdict.

    Labels that came with the images never choose the model, but they know more than the verdict's estimate.
    """
    change = f"on your labelled images the accuracy went from {before:.1f}% to {after:.1f}%."
    if after < before:
        reasons = list(verdict.reasons)
        if not verdict.is_harmful:
            reasons.append("That verdict uses no labels, and your labels overrule it.")
        return {"next_step": f"Keep the original model: {change}", "reasons": reasons}
    needed_gain = _GAIN_THAT_OVERRULES if verdict.is_harmful else 0
    if after > before + needed_gain:
        return {"next_step": f"Use the adapted model: {change}"}
    return {}


def estimate_sentence(summary: "Summary") -> str | None:
    """The accuracy to expect on later images. Runs of earlier releases have no estimate."""
    if summary.estimated_accuracy is None:
        return None
    sentence = f"Estimated accuracy on later images like these: {summary.estimated_accuracy:.0f}%"
    ends = (summary.health or {}).get("accuracy_range")
    if ends:
        sentence += f" (between {ends[0]:.0f}% and {ends[1]:.0f}%, nine times in ten)"
    return sentence + "."


def changed_count(summary: "Summary") -> str:
    """The number of changed predictions, marked if it was estimated from a sample."""
    if summary.compared_images in (None, summary.images):
        return f"{summary.changed_predictions:,}"
    return f"about {summary.changed_predictions:,}"


def unknown_sentence(summary: "Summary") -> str | None:
    """How many images got no class, if the run looked for such images."""
    if not (summary.health and summary.inputs.get("unknown")) or summary.kept == "original":
        return None
    return f"It took {summary.health['evidence']['unknown_share']:.0%} of the images to be of no class."


def outcome_sentences(summary: "Summary") -> list[str]:
    """Which model the run hands back, and what evidence it used. Earlier formats lack some of the figures."""
    evidence = (summary.health or {}).get("evidence", {})
    sentences = []
    if summary.kept not in (None, "original") and summary.changed_predictions == 0:
        sentences.append("The run changed no prediction: on these images the model makes the same mistakes.")
    elif summary.kept:
        sentences.append(_KEPT[summary.kept])
    if evidence.get("guide_agreement") is not None:
        sentences.append(
            f"The guide's own answer is the final label of {evidence['guide_agreement']:.0%} of the images."
        )
    if evidence.get("labels"):
        sentences.append(
            f"It trained on the true labels of {evidence['labels']:,} of the images, which are not scored."
        )
    on_unknown = unknown_sentence(summary)
    if on_unknown:
        sentences.append(on_unknown)
    if evidence.get("earlier_images"):
        sentences.append(f"It remembered {evidence['earlier_images']:,} images of earlier runs.")
    if summary.holdout_agreement is not None:
        sentences.append(
            "Holdout agreement: fitted without an image, the model gives it this run's label "
            f"{summary.holdout_agreement:.0f}% of the time. That is not accuracy: the labels may be wrong."
        )
    return sentences
