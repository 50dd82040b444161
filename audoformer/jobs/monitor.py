"""The function that says when a run has gone stale."""

import shlex
from dataclasses import dataclass
from pathlib import Path

import torch.nn.functional as F

from audoformer.core import drift
from audoformer.data.image_set import is_location, locations_in
from audoformer.errors import InputError, TrainingError
from audoformer.jobs.arguments import Data, Location, Setting
from audoformer.jobs.choosing import choose
from audoformer.jobs.machine import running
from audoformer.jobs.predict import open_for_inference, reader_for_inference
from audoformer.models.embedding.embed import embed
from audoformer.models.head_update import head_outputs
from audoformer.reporting import Reporter
from audoformer.runs.opening import run_folder
from audoformer.runs.predictions import decide
from audoformer.runs.reference_images import class_counts, reference_images

_SHOWN = 10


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


def monitor(model: Location, data: Data, *, quiet: bool = False, **settings: Setting) -> Drift:
    """Say whether new images still look like those that a run was adapted to, or trained on.

    Args:
        model: a run folder. Nothing is written to it.
        data: the new images. Any labels are ignored.
        quiet: print nothing.
        settings: such as `batch_size` and `device`.

    Returns:
        `drift`, which is true where the `p_value` is below 0.05; `conclusive`, which is false where
        the images were too few or too alike to tell; the size of the change, `mmd`; the
        `next_step`; the count of `images` and what they were `compared_with`; the ten that `moved_most`; and
        `mix_changed`, with the `class_shares` before and now, the largest change first.
    """
    chosen, reporter = choose(settings, None, "monitor"), Reporter(quiet)
    if (folder := run_folder(model)) is None:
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
    outputs = head_outputs(network.cpu(), embeddings[images.positions])
    if not outputs.features.isfinite().all():
        raise TrainingError("The model's output is not finite on these images. Try --precision fp32.")

    found = drift.compare(earlier.rows, getattr(outputs, earlier.space))
    counts = earlier.class_counts, class_counts(decide(network, outputs).labels, len(network.classes))
    mix_changed = drift.mix_changed(*counts)
    before, now = (F.normalize(part.double(), p=1, dim=0).tolist() for part in counts)
    shares = zip([*network.classes, ""], before, now, strict=True)
    return Drift(
        found.drift,
        found.conclusive,
        round(found.p_value, 4),
        round(found.mmd, 4),
        _next_step(found, mix_changed, Path(model), data),
        len(images),
        earlier.description,
        [images.name(at) for at in found.distances.argsort(descending=True, stable=True)[:_SHOWN].tolist()],
        mix_changed,
        {
            name: (round(old, 4), round(new, 4))
            for name, old, new in sorted(shares, key=lambda row: -abs(row[1] - row[2]))
            if old or new
        },
    )


def _next_step(found: drift.Comparison, mix_changed: bool, run: Path, data: Data) -> str:
    places = [word for place in locations_in(data) or ["DATA"] for word in ("--data", str(place))]
    again = shlex.join(["audoformer-train", "adapt", "--model", str(run), *places, "--out", "NEW_RUN"])
    if found.drift:
        return f"Look at the images that moved most. If more like them will come, adapt: {again}"
    if not found.conclusive:
        return (
            f"Look at the images, and monitor again with about 100 varied ones. Near copies count once, "
            f"which leaves {found.distinct_images} to compare: too few."
        )
    if mix_changed:
        return f"Keep the model: only the mix of classes has changed. If that lasts, adapt: {again}"
    return "Keep the model, and monitor the next images."
