"""How `Adapter.fit` grows, on a synthetic target of any size with 768 columns and 345 classes.

    python -m benchmarks.large_targets fit ROWS [auto|torch|faiss] [--seed N]
    python -m benchmarks.large_targets search ROWS [auto|torch|faiss]

`search` times the neighbour search alone.
Each call adds a row to results/large-targets.csv. The time is the processor's, on one thread, and the memory
is the whole process's peak, with PyTorch and the inputs. Needs Linux.
"""

import argparse
import csv
import resource
import time
from pathlib import Path

import torch
from torch import Tensor

from audoformer import Adapter
from audoformer.core.space import NEIGHBOURS, principal_axes
from audoformer_kernels.knn import resolve_backend
from audoformer_kernels.knn.graph import nearest_others
from benchmarks.harness.machine import hardware_name

RESULTS = Path(__file__).parent / "results" / "large-targets.csv"
COLUMNS = "job", "rows", "seed", "way", "seconds", "gib", "model", "labels", "head", "hardware"

_NOISE = 1.6  # leaves the model right on 71% of the rows
_LATENT = 96  # directions that the classes and their kinds differ in
_FAMILY = 5  # classes that look alike
_KINDS = 4  # of each class, such as poses
_STYLES = 16  # directions of large variance that say nothing of the class


def large_target(
    rows: int, classes: int = 345, width: int = 768, seed: int = 0
) -> tuple[Tensor, Tensor, Tensor]:
    """Embeddings, the logits of a head that has met a shift, and the truth."""
    random = torch.Generator().manual_seed(seed)

    def normal(*shape: int) -> Tensor:
        return torch.randn(*shape, generator=random)

    means = 0.7 * normal(classes, _LATENT)[torch.arange(classes) // _FAMILY] + 0.7 * normal(classes, _LATENT)
    kinds = 0.6 * normal(classes, _KINDS, _LATENT)
    axes = torch.linalg.qr(normal(width, _LATENT + _STYLES)).Q.T
    weight = torch.cat([means + 0.7 * normal(classes, _LATENT), 0.3 * normal(classes, _STYLES)], dim=1) / 12
    bias = 0.7 * normal(classes)
    truth = torch.randint(classes, (rows,), generator=random)
    embeddings, logits = torch.empty(rows, width), torch.empty(rows, classes)
    for part in torch.arange(rows).split(4096):
        labels, count = truth[part], len(part)
        latent = means[labels] + kinds[labels, part % _KINDS] + _NOISE * normal(count, _LATENT)
        latent = torch.cat([latent, 2.5 * normal(count, _STYLES)], dim=1)
        embeddings[part] = 0.5 + latent @ axes + 0.5 * normal(count, width)
        logits[part] = latent @ weight.T + bias
    return embeddings, logits, truth


def fit(embeddings, logits, truth, knn):
    Adapter(knn=knn).fit(embeddings[:100], logits[:100])  # loads the libraries
    start = time.process_time()
    adapter = Adapter(knn=knn).fit(embeddings, logits)
    seconds = time.process_time() - start
    by_head = torch.cat([*map(adapter.predict, embeddings.split(4096), logits.split(4096))])
    predicted = {"model": logits.argmax(dim=1), "labels": adapter.labels_, "head": by_head}
    accuracies = {name: 100 * float((labels == truth).double().mean()) for name, labels in predicted.items()}
    return {"seconds": seconds, **accuracies}


def search(embeddings, logits, truth, knn):
    points = torch.nn.functional.normalize(principal_axes(embeddings).coordinates(embeddings))
    backend = resolve_backend(points.device, knn)
    nearest_others(points[:1000], NEIGHBOURS, backend)  # loads the libraries
    start = time.process_time()
    nearest_others(points, NEIGHBOURS, backend)
    return {"seconds": time.process_time() - start}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("job", choices=("fit", "search"))
    parser.add_argument("rows", type=int)
    parser.add_argument("way", choices=("auto", "torch", "faiss"), nargs="?", default="auto")
    parser.add_argument("--seed", type=int, default=0)
    case = parser.parse_args()
    torch.set_num_threads(1)
    job = fit if case.job == "fit" else search
    figures = job(*large_target(case.rows, seed=case.seed), case.way)
    figures["gib"] = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    row = vars(case) | {name: round(figure, 3) for name, figure in figures.items()}
    print(row)
    with RESULTS.open("a", newline="") as file:
        writer = csv.DictWriter(file, COLUMNS, lineterminator="\n")
        if not file.tell():
            writer.writeheader()
        writer.writerow(row | {"hardware": hardware_name(torch.device("cpu"))})


if __name__ == "__main__":
    main()
