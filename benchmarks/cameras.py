"""How often `monitor` finds a change of camera that costs a model ten points, and how often it errs.

    python -m benchmarks.cameras SHIFTS WORK [--models resnet18,dinov2]

SHIFTS is the folder of the shifts' `score.py`, which has the data sets, the source models and most of the
cameras. WORK keeps the source models. For each data set, a run has met 300 images that its model was not
trained on, and the new images are 100 others.
"""

import argparse
import runpy
from collections import defaultdict
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image

from audoformer.core import drift

EARLIER, NEW = 300, 100
HARMFUL = 10  # points of accuracy
CAMERAS = ("blur", "jpeg", "noise", "dim", "cast", "haze")
FAILURES = {
    "underexposed": lambda pixels, random: 0.25 * pixels,
    "dark": lambda pixels, random: 0.06 * pixels + random.normal(0, 1, pixels.shape),
    "lens cap": lambda pixels, random: random.normal(8, 2, pixels.shape),
    "white": lambda pixels, random: np.full(pixels.shape, 255),
}


def as_pixels(arrays):
    return torch.from_numpy(np.stack(arrays).clip(0, 255).astype(np.uint8))


def video(pixels, count, random):
    """Frames of one scene, each with up to 3% cut from every edge, and a little flicker and noise."""
    side = len(pixels)
    for _ in range(count):
        left, top, right, bottom = random.uniform(0, 0.03 * side, 4)
        frame = Image.fromarray(pixels).resize((side, side), box=(left, top, side - right, side - bottom))
        yield np.asarray(frame) * random.uniform(0.95, 1.05) + random.normal(0, 1.5, pixels.shape)


def trials(shifts, model, rows, side):
    """Yields the kind of run, the kind of new images, and whether drift was reported."""
    random = np.random.default_rng(0)

    def outputs(pixels):
        with torch.autocast("cpu", torch.bfloat16):
            embeddings, logits = shifts.outputs(model, pixels)
        return embeddings.float(), logits

    def accuracy(logits, labels):
        return 100 * float((logits.argmax(dim=1) == labels).float().mean())

    old_pixels, old_labels = shifts.loaded(rows[:EARLIER], side)
    old_embeddings, old_logits = outputs(old_pixels)
    runs = {
        "adapted": old_embeddings,
        "source": drift.ClassStatistics.of(old_embeddings, old_labels, old_logits.shape[1]),
    }

    new_rows = rows[EARLIER : EARLIER + NEW]
    clean, labels = shifts.loaded(new_rows, side)
    embeddings, logits = outputs(clean)
    cases = [("unchanged", clean, embeddings)]
    for label in labels.unique()[:4]:
        cases.append(("unchanged, one class", clean[labels == label], embeddings[labels == label]))
    frames = as_pixels([frame for scene in clean[:10].numpy() for frame in video(scene, 10, random)])
    cases.append(("unchanged, ten videos", frames, outputs(frames)[0]))

    changed = {camera: shifts.loaded(new_rows, side, camera)[0] for camera in CAMERAS}
    for name, failure in FAILURES.items():
        changed[name] = as_pixels(failure(clean.numpy(), random))
    for name, pixels in changed.items():
        changed_embeddings, changed_logits = outputs(pixels)
        if accuracy(logits, labels) - accuracy(changed_logits, labels) >= HARMFUL:
            cases.append((f"harmful: {name}", pixels, changed_embeddings))

    for case, pixels, new in cases:
        thumbnails = F.adaptive_avg_pool2d(pixels.float().mean(dim=3), drift.THUMBNAIL_SIDE)
        for run, earlier in runs.items():
            yield run, case, drift.compare(earlier, new, thumbnails[drift.tested_rows(len(new))]).drift


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shifts", type=Path)
    parser.add_argument("work", type=Path)
    parser.add_argument("--models", default="resnet18,dinov2")
    arguments = parser.parse_args()
    shifts = SimpleNamespace(**runpy.run_path(str(arguments.shifts / "score.py")))
    arguments.work.mkdir(parents=True, exist_ok=True)

    # The last target of a data set is one of the training domains themselves, where it has such a target.
    last_targets = {target[2].split("-")[0]: target for target in shifts.targets(shifts.DATA, shifts.SETS)}
    alarms = defaultdict(lambda: defaultdict(list))
    for kind in arguments.models.split(","):
        for _, _, source, classes, resnet_side, source_rows, rows, _ in last_targets.values():
            side = resnet_side if kind == "resnet18" else shifts.DINO_SIDE
            model = shifts.source_model(
                kind, arguments.work / f"{source}-{kind}.pt", classes, side, source_rows
            )
            for run, case, alarm in trials(shifts, model, rows, side):
                alarms[case][run].append(alarm)
                if case.startswith("harmful"):
                    alarms["harmful, all"][run].append(alarm)
    for case, runs in sorted(alarms.items()):
        counts = [f"{run} {sum(found):3} of {len(found):3}" for run, found in runs.items()]
        print(f"{case:24}", *counts, sep="   ")


if __name__ == "__main__":
    main()
