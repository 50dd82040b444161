"""How often `monitor` reports drift, on the suite's embeddings.

    python -m benchmarks.suite.drift SUITE/tasks [--seeds 2]

Half of a domain is the run's sample. The new images are 100 of the other half, or of another domain. The
suite has no pictures, so near copies are told by their embeddings alone; `benchmarks.cameras` has pictures.
"""

import argparse
from collections import defaultdict
from pathlib import Path

import torch
import torch.nn.functional as F
from safetensors.torch import load_file

from audoformer.core.drift import ClassStatistics, compare

NEW = 100


def spaces_in(folder):
    """The embeddings and labels of each domain, grouped by the encoder that made them."""
    spaces = defaultdict(dict)
    for file in sorted(folder.glob("*.safetensors")):
        dataset, pair, model = file.stem.split(".")
        source, target = pair.split("-")
        # Only a fine-tuned ResNet differs from source to source.
        encoder = f"{model} of {source}" if model == "resnet18" else model
        stored = load_file(file)
        spaces[dataset, encoder][target] = F.normalize(stored["embeddings"].float()), stored["labels"].long()
    return spaces


def frames(scenes, count, domain):
    """Each scene, moved `count` times along the domain's own directions, to a cosine of about 0.8."""
    rows = scenes.repeat_interleave(count, dim=0)
    centred = domain - domain.mean(dim=0)
    return rows + 0.45 * torch.randn(len(rows), len(domain)) @ centred / len(domain) ** 0.5


def shuffled(rows):
    return rows[torch.randperm(len(rows))]


def trials(embeddings, labels, other_domains):
    """Yields the kind of run, the kind of new images, and whether drift was reported."""
    old, new = torch.randperm(len(labels)).chunk(2)
    earlier, fresh, fresh_labels = embeddings[old], embeddings[new], labels[new]
    class_count = int(labels.max()) + 1
    present = shuffled(labels.unique())
    tail = shuffled(20 ** -torch.linspace(0, 1, class_count))
    # The cases in capitals are drift.
    cases = [
        ("fresh", fresh[:NEW]),
        ("10 fresh", fresh[:10]),
        ("all fresh", fresh),
        ("10 videos", frames(fresh[:10], 10, embeddings)),
        ("1 video", frames(fresh[:1], NEW, embeddings)),
        ("near copies of the sample", frames(earlier[:NEW], 1, embeddings)),
        ("long tail", fresh[torch.rand(len(new)) < tail[fresh_labels]][:NEW]),
        ("half the classes", fresh[torch.isin(fresh_labels, present[: len(present) // 2])][:NEW]),
        ("one class", fresh[fresh_labels == fresh_labels[0]][:NEW]),
    ]
    for other in map(shuffled, other_domains):
        cases += [
            ("ANOTHER DOMAIN", other[:NEW]),
            ("20 OF ANOTHER", other[:20]),
            ("HALF OF ANOTHER", torch.cat([other[: NEW // 2], fresh[: NEW // 2]])),
        ]
    runs = {
        "adapted": earlier.half(),
        "on 40 videos": frames(earlier[:40], 10, embeddings).half(),
        "source": ClassStatistics.of(earlier, labels[old], class_count),
    }
    for run, sample in runs.items():
        for case, rows in cases:
            yield run, case, compare(sample, rows).drift


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tasks", type=Path)
    parser.add_argument("--seeds", type=int, default=2)
    arguments = parser.parse_args()
    spaces = spaces_in(arguments.tasks)
    alarms = defaultdict(lambda: defaultdict(list))
    for seed in range(arguments.seeds):
        torch.manual_seed(seed)
        for domains in spaces.values():
            for name, (embeddings, labels) in domains.items():
                others = [rows for other, (rows, _) in domains.items() if other != name]
                for run, case, alarm in trials(embeddings, labels, others):
                    alarms[case][run].append(alarm)
    for case, runs in alarms.items():
        rates = [f"{run} {sum(found) / len(found):6.1%}" for run, found in runs.items()]
        print(f"{case:26} {len(runs['adapted']):4} trials", *rates, sep="   ")


if __name__ == "__main__":
    main()
