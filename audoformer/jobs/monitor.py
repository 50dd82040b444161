"""`monitor`: whether new images still look like those of a run."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from audoformer.core import drift
from audoformer.core.caller_state import default_torch_state
from audoformer.data.decoding import as_shown, opened
from audoformer.data.image_set import ImageSet, is_location
from audoformer.errors import InputError, TrainingError
from audoformer.jobs.arguments import Data, Location, Setting
from audoformer.jobs.choosing import choose
from audoformer.jobs.machine import running
from audoformer.jobs.next_commands import go_on_command, start_afresh_command
from audoformer.jobs.predict import open_for_inference, reader_for_inference
from audoformer.models.embedding.embed import embed
from audoformer.models.head_update import head_outputs
from audoformer.reporting import Reporter
from audoformer.runs.folder import read_summary
from audoformer.runs.opening import run_folder
from audoformer.runs.predictions import decide
from audoformer.runs.reference_images import class_counts, reference_images

_SHOWN = 10  # of the images that moved most
_ENOUGH_IMAGES = 100


@dataclass(frozen=True)
class Drift:
    """What `monitor` found."""

    drift: bool
    conclusive: bool
    p_value: float
    mmd: float
    next_step: str
    images: int
    compared_with: str
    moved_most: list[str]
    mix_changed: bool
    class_shares: dict[str, tuple[float, float]]


class DriftError(RuntimeError):
    """Raised for `fail_on_drift`. Its `found` is what `monitor` would have returned."""

    def __init__(self, found: Drift) -> None:
        super().__init__(found)
        self.found = found

    def __str__(self) -> str:
        return f"The images have drifted (p = {self.found.p_value:.3f}). {self.found.next_step}"


@default_torch_state()
def monitor(
    model: Location, data: Data, *, fail_on_drift: bool = False, quiet: bool = False, **settings: Setting
) -> Drift:
    """Say whether new images still look like those that a run was adapted to, or trained on.

    Args:
        model: a run folder. Nothing is written to it.
        data: the new images. Any labels are ignored.
        fail_on_drift: on drift, raise a `RuntimeError` whose `found` is the result.
        quiet: print nothing.
        settings: such as `batch_size` and `device`.

    Returns:
        `drift`, which is true where the `p_value` is below 0.05; `conclusive`, which is false where
        the images were too few or too alike to tell; the size of the change, `mmd`; the
        `next_step`; the count of `images` and what they were `compared_with`; the ten that `moved_most`; and
        `mix_changed`, with the `class_shares` before and now, the largest change first.
    """
    chosen = choose(settings, None, "monitor")
    reporter = Reporter(quiet)
    folder = run_folder(model)
    if folder is None:
        raise InputError(
            f"`monitor` compares with a run's images, and {model if is_location(model) else 'the model'} "
            "is not a run folder. Adapt it first, and give that --out as --model."
        )
    network, resolved, device = open_for_inference(model, chosen, reporter)
    earlier = reference_images(folder, network)
    with reporter.showing_bars(), running(resolved):
        reader = reader_for_inference(data, "ignored", network, resolved, device, reporter)
        (embeddings,) = embed([network], reader.batches(), resolved, reporter)
        images = reader.finish()
        thumbnails = _thumbnails(images)
    outputs = head_outputs(network.cpu(), embeddings[images.positions])
    if not outputs.features.isfinite().all():
        raise TrainingError("The model's output is not finite on these images. Try --precision fp32.")

    rows = outputs.embeddings if earlier.space == "embeddings" else outputs.features
    comparison = drift.compare(earlier.rows, rows, thumbnails)
    furthest = comparison.distances.argsort(descending=True, stable=True)[:_SHOWN]
    counts = class_counts(decide(network, outputs).labels, len(network.classes))
    mix_changed = drift.mix_changed(earlier.class_counts, counts)
    found = Drift(
        drift=comparison.drift,
        conclusive=comparison.conclusive,
        p_value=round(comparison.p_value, 4),
        mmd=round(comparison.mmd, 4),
        next_step=_next_step(comparison, mix_changed, folder, data),
        images=len(images),
        compared_with=earlier.description,
        moved_most=[images.name(index) for index in furthest.tolist()],
        mix_changed=mix_changed,
        class_shares=_class_shares(network.classes, earlier.class_counts, counts),
    )
    if not found.conclusive:
        reporter.warn("Cannot tell if there is drift: the images are too few or too alike.")
    if fail_on_drift and found.drift:
        raise DriftError(found)
    return found


def _thumbnails(images: ImageSet) -> Tensor:
    """Tiny grey copies of the images that the tests read."""
    size = (drift.THUMBNAIL_SIDE, drift.THUMBNAIL_SIDE)
    thumbnails = []
    for index in drift.tested_rows(len(images)).tolist():
        with opened(images.sources[index]) as image:
            thumbnails.append(np.asarray(as_shown(image).resize(size, Image.Resampling.BOX).convert("L")))
    return torch.from_numpy(np.stack(thumbnails))


def _class_shares(classes: list[str], earlier: Tensor, now: Tensor) -> dict[str, tuple[float, float]]:
    """Each predicted class's share before and now, the largest change first. No class is named ""."""
    names = [*classes, ""]
    old, new = F.normalize(torch.stack([earlier, now]).double(), p=1)
    shares = {}
    for index in (old - new).abs().argsort(descending=True, stable=True).tolist():
        if old[index] or new[index]:
            shares[names[index]] = round(float(old[index]), 4), round(float(new[index]), 4)
    return shares


def _next_step(comparison: drift.Comparison, mix_changed: bool, run: Path, data: Data) -> str:
    go_on = go_on_command(run, data)
    if comparison.drift:
        look = "Look at the images that moved most, and mend the camera if it is at fault."
        if read_summary(run).stage == "source":
            return f"{look} If more like them will come, adapt:\n  {go_on}"
        afresh = start_afresh_command(run, data) or "adapt the original model as you did for the first run"
        return (
            f"{look} If the earlier kind of image will still come too, go on from this run:\n  {go_on}\n"
            f"If the new kind has replaced it, start afresh from the original model:\n  {afresh}"
        )
    if not comparison.conclusive:
        if len(comparison.distances) < _ENOUGH_IMAGES / 2:
            return f"These images are too few to tell. Monitor again with about {_ENOUGH_IMAGES} varied ones."
        return (
            f"These images are too alike to tell: near copies count once, which leaves "
            f"{comparison.distinct_images}, and that is too few. Look at them: if they should differ, the "
            f"camera may be stuck. Otherwise monitor again with about {_ENOUGH_IMAGES} varied ones."
        )
    if mix_changed:
        return f"Keep the model: only the mix of classes has changed. If that lasts, adapt:\n  {go_on}"
    return "Keep the model, and monitor the next images."
