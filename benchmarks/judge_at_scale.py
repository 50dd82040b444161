"""Compares the judge's forecasts with what really happens, on a very large synthetic target.

    python -m benchmarks.judge_at_scale [--rows 65536] [--classes 512] [--half]

With --half, only half of the classes are in the target. Each change is forecast twice: as the core does, and
with no bound on the inputs that grow with the number of images.
"""

import argparse
from unittest import mock

import torch

from audoformer import Adapter
from audoformer.core import judge
from audoformer.core.adapter import fit_of
from audoformer.core.head import fit_head
from benchmarks.large_targets import large_target
from benchmarks.suite.cuts import accuracy


def changes(sample):
    """The logits after the fitted change, and after changes such as a rash method might make."""
    space = sample.inputs.spaces[0]
    logits = sample.inputs.logits
    head = fit_head(
        space.coordinates, space.variances, logits, sample.labelling.targets, sample.labelling.penalty
    )
    noise = torch.randn(head.weight.shape, generator=torch.Generator().manual_seed(0))
    yield "the fitted change", head.apply(space.coordinates, logits)
    yield "30% of it", head.times(0.3).apply(space.coordinates, logits)
    yield "equal shares by force", logits - logits.mean(dim=0)
    for size in (0.005, 0.01, 0.02):
        yield f"noise of {size} in the weights", logits + space.coordinates @ (size * noise)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--rows", type=int, default=65_536)
    parser.add_argument("--classes", type=int, default=512)
    parser.add_argument("--half", action="store_true")
    given = parser.parse_args()
    embeddings, logits, truth = large_target(2 * given.rows if given.half else given.rows, given.classes)
    if given.half:
        present = truth < given.classes // 2
        embeddings, logits, truth = embeddings[present], logits[present], truth[present]

    adapter = Adapter().fit(embeddings, logits)
    taken = accuracy(adapter.predict_proba(embeddings, logits), truth) - accuracy(logits, truth)
    print(f"The adapter gains {taken:+.1f}, with the verdict {adapter.health_['verdict']!r}.")
    sample = fit_of(adapter).sample
    truth = truth[sample.rows]
    before = accuracy(sample.inputs.logits[sample.nodes], truth)
    print(f"{len(truth):,} images, {before:.1f}% right")
    print("change | true gain | forecast gain | risk | unbounded: forecast gain | risk")
    for name, changed in changes(sample):
        gain = accuracy(changed[sample.nodes], truth) - before
        bounded = sample.forecast(changed)
        with mock.patch.object(judge, "MOST_IMAGES", len(truth)):
            unbounded = sample.forecast(changed)
        forecasts = [f"{one.gain:+.1f} | {one.risk:.1%}" for one in (bounded, unbounded)]
        print(name, f"{gain:+.1f}", *forecasts, sep=" | ", flush=True)


if __name__ == "__main__":
    main()
