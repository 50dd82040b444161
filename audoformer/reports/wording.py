"""What the terminal and the report both say of the evidence that a run had."""

from collections.abc import Mapping
from typing import Any


def evidence_sentences(health: Mapping[str, Any], inputs: Mapping[str, Any]) -> list[str]:
    evidence, sentences = health.get("evidence"), []
    if not evidence:
        return []
    if inputs.get("guide"):
        sentences.append(
            f"The guide's answers had {evidence['guide_weight']:.0%} of the weight, and the model's "
            f"{evidence['model_weight']:.0%}. In finding alike images, the guide had "
            f"{evidence['guide_embeddings_weight']:.0%}."
        )
    if evidence["labels"]:
        sentences.append(f"It trained on {evidence['labels']:,} true labels, whose images are not scored.")
    if inputs.get("unknown"):
        sentences.append(f"It took {evidence['unknown_share']:.0%} of the images to be of no class.")
    if evidence["earlier_images"]:
        sentences.append(
            f"It started from the chain's first model, and remembered {evidence['earlier_images']:,} "
            "images of earlier runs."
        )
    return sentences
