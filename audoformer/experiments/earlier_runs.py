"""Whether an experiment can reuse a run from before format version 4.

Such a run's folder is named only for its settings and the path of its data. So today's images and labels are
compared with what the run itself has stored.
"""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from audoformer.data.image_set import open_images
from audoformer.experiments.run_data import RunData
from audoformer.reporting import Reporter
from audoformer.runs.checkpoint_file import read_facts
from audoformer.runs.names import ANALYSIS, CHECKPOINT, SUMMARY


class StoredForm(NamedTuple):
    """A run's data, in the form in which a run stores it."""

    inputs: dict[str, str]
    """The digests among the `inputs` of a summary or a checkpoint."""
    labels: Tensor
    """The labels that score an adaptation, in the listed order."""
    listed_rows: Tensor
    """Each image's row in that order. The images are sorted by their content."""


def stored_form(data: RunData) -> StoredForm:
    """Read and decode the images, as a run does."""
    given = data.given_labels()
    silent = Reporter(quiet=True)
    images = open_images(
        data.location, data.classes, data.skip_bad, silent, options=data.options, further=given.sources
    )
    if data.classes is None:
        inputs = {"images_or_labels": images.digest(images.labels)}
    else:
        inputs = {"images": images.digest()}
    if data.labelled:
        inputs["given_labels"] = images.digest(given.for_images(images))
    order = torch.tensor(images.listed_order)
    return StoredForm(inputs, images.labels[order], order.argsort())


def had_these_inputs(folder: Path, data: StoredForm, settings: Mapping[str, Any]) -> bool:
    """Whether the finished or interrupted run in `folder` had this data.

    It must also have had these `settings`, as far as it has stored them.
    """
    try:
        is_finished = (folder / SUMMARY).exists()
        facts = (
            json.loads((folder / SUMMARY).read_bytes()) if is_finished else read_facts(folder / CHECKPOINT)
        )
        inputs = facts["inputs"]
        if any(inputs[name] != digest for name, digest in data.inputs.items()):
            return False
        if any(name in inputs and inputs[name] != value for name, value in settings.items()):
            return False
        if is_finished and facts["stage"] == "adapt":
            return _was_scored_by(load_file(folder / ANALYSIS), data)
        return True
    except (OSError, ValueError, KeyError, SafetensorError):  # the run lacks the means to tell
        return False


def _was_scored_by(analysis: Mapping[str, Tensor], data: StoredForm) -> bool:
    """An adaptation's inputs leave out the labels that only score it, but its analysis has them."""
    labels = data.labels
    if "trained_on" in analysis:
        labels = labels.where(~analysis["trained_on"], -1)
    sampled = analysis["sampled"]
    has_same_order = torch.equal(sampled, data.listed_rows[: len(sampled)])
    return has_same_order and torch.equal(analysis["labels"], labels)
