"""Score whole adaptations beside AdaBN and SHOT, on images that they never saw.

    python -m benchmarks.shifts.score DATA WORK [--methods default,adabn,shot] [--cuts whole,half,one]

DATA holds data sets as SET/DOMAIN/CLASS/*.jpg. WORK keeps the source models, and each run as a row of
`shifts.csv`. docs/repair.md has the figures.
"""

import argparse
import csv
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

import torch
from torch import nn

from benchmarks.shifts import methods
from benchmarks.shifts.targets import (
    Images,
    Target,
    fast_arithmetic,
    fine_tuned_targets,
    model_inputs,
    published_targets,
)

SETTINGS = {
    "default": {},
    "head": {"epochs": 0},
    "labels": {},
    "guide": {"guide": "google/siglip-base-patch16-224"},
    "trained": {"epochs": 4},
    "trained+mmd": {"epochs": 4, "beta": 0.1},
}
"""The product's variants. "labels" is given the first 30 images' classes."""
PEERS = {"adabn": methods.adabn, "shot": methods.shot}
_LABELS = 30
_LOSS = 3.0  # points


class Row(NamedTuple):
    target: str
    kind: str
    cut: str
    method: str
    before: float
    gain: float
    seconds: float
    """Of processor time."""


def cut_from(seen: Images, cut: str) -> Images:
    """All the images, those of every other class, or those of the commonest class."""
    if cut == "half":
        return seen.rows(seen.labels % 2 == 0)
    if cut == "one":
        return seen.rows(seen.labels == seen.labels.mode().values)
    return seen


@torch.no_grad()
def accuracy(model: nn.Module, images: Images) -> float:
    with fast_arithmetic():
        logits = torch.cat([model(model_inputs(model, batch)) for batch in images.pixels.split(16)])
    return 100 * float((logits.argmax(dim=1) == images.labels).float().mean())


def adapted_by(method: str, model: nn.Module, seen: Images) -> nn.Module:
    if method in PEERS:
        return PEERS[method](model, seen.pixels)
    labels = seen.labels[: _LABELS if method == "labels" else 0]
    return methods.adapt(model, seen.pixels, labels, **SETTINGS[method])


def measure(targets: Iterable[Target], method_names: list[str], cuts: list[str]) -> Iterator[Row]:
    for target in targets:
        before = accuracy(target.model, target.unseen)
        for cut in cuts:
            if cut == "half" and target.seen.labels.max() < 3:
                continue  # half of two classes is one
            for method in method_names:
                started = time.process_time()
                model = adapted_by(method, target.model, cut_from(target.seen, cut))
                seconds = time.process_time() - started
                gain = accuracy(model, target.unseen) - before
                yield Row(
                    target.name, target.kind, cut, method, *(round(x, 1) for x in (before, gain, seconds))
                )


def table(rows: Iterable[Row]) -> str:
    groups = defaultdict(list)
    for row in rows:
        groups[row.method, row.kind if row.cut == "whole" else "classes absent"].append(row)
    lines = ["| method | targets | count | mean gain | losses | worst | seconds |", "|---" * 7 + "|"]
    for (method, kind), group in sorted(groups.items()):
        gains = [row.gain for row in group]
        losses = sum(gain < -_LOSS for gain in gains)
        seconds = fmean(row.seconds for row in group)
        figures = f"{len(gains)} | {fmean(gains):.1f} | {losses} | {min(gains):.1f} | {seconds:.1f}"
        lines.append(f"| {method} | {kind} | {figures} |")
    return "\n".join(lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("work", type=Path)
    parser.add_argument("--methods", default="default,adabn,shot", help=", ".join([*SETTINGS, *PEERS]))
    parser.add_argument("--cuts", default="whole,half,one")
    parser.add_argument("--only", default="", help="words with commas between; a target's name must have one")
    parser.add_argument("--published", help="an ImageNet model to score on Office-31's webcam instead")
    parser.add_argument("--images", type=int, default=256, help="how many the published model meets")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()

    options.work.mkdir(parents=True, exist_ok=True)
    if options.published:
        targets = published_targets(options.data, options.published, options.images, options.seed)
    else:
        targets = fine_tuned_targets(options.data, options.work, options.seed)
    words = options.only.split(",")
    chosen = (target for target in targets if any(word in target.name for word in words))

    rows = []
    with (options.work / "shifts.csv").open("a", newline="", buffering=1) as file:
        for row in measure(chosen, options.methods.split(","), options.cuts.split(",")):
            csv.writer(file).writerow(row)
            rows.append(row)
    print(table(rows))


if __name__ == "__main__":
    main()
