"""The do-no-harm benchmark: skewed, partial, tiny and unshifted targets, for the default and its rivals.

    python -m benchmarks.targets OFFICE31 OUT SEED

SEED draws the targets. Finished runs in OUT are reused. The figures go to results/targets-SEED.csv.
"""

import csv
import sys
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
from PIL import Image, ImageFilter

from audoformer.data.digits import write_digits
from audoformer.experiments.workspace import Workspace, read_scores
from audoformer.settings import DEMO

RESULTS = Path(__file__).parent / "results"
OFFICE = {"image_size": 128, "train_blocks": 2}
DIGITS = {name: value for name, value in DEMO.items() if name != "epochs"}
METHODS = {
    "audoformer": {"method": "audoformer"},
    "shot": {"method": "shot"},
    # Wrong for most of these targets, so it supplies the harm that the warning is judged on.
    "equal-shares": {"method": "audoformer", "class_shares": "equal"},
}

Images = list[tuple[Path, str]]


def draw(root: Path, counts: list[int], number: int, seed: int) -> Images:
    """`counts[i]` images of the i-th class, in a shuffled order of the classes."""
    random = np.random.default_rng([seed, number])
    folders = sorted({file.parent for file in root.rglob("*.*")})
    images = []
    for at, count in zip(random.permutation(len(folders)), counts, strict=False):
        files = sorted(folders[at].iterdir())
        images += [(files[index], folders[at].name) for index in random.permutation(len(files))[:count]]
    return images


def sketched(images: Images, folder: Path) -> Images:
    """Dark edges on white, as a stand-in for drawings."""
    folder.mkdir(parents=True, exist_ok=True)
    sketches = []
    for number, (file, name) in enumerate(images):
        grey = Image.open(file).convert("L").resize((146, 146)).filter(ImageFilter.GaussianBlur(1.5))
        edges = np.hypot(*np.gradient(np.asarray(grey, dtype=float)))
        ink = (edges / np.quantile(edges, 0.97)).clip(0, 1)
        Image.fromarray((255 - 255 * ink).astype(np.uint8)).save(folder / f"{number}.png")
        sketches.append((folder / f"{number}.png", name))
    return sketches


def strangers(handwritten: Path, count: int, seed: int) -> Images:
    """Images of no Office-31 class, which are left out of the accuracy."""
    return [(file, "unknown") for file, _ in draw(handwritten, [count] * 10, 0, seed)[::10]]


def targets(office: Path, handwritten: Path, out: Path, seed: int) -> Iterator[tuple[str, str, Images]]:
    """A name, the source, and the images."""
    amazon, dslr, webcam = (office / name for name in ("amazon", "dslr", "webcam"))
    drawn, unknown = partial(draw, seed=seed), strangers(handwritten, 34, seed)
    tail = [round(count) for count in np.geomspace(40, 1.5, 31)]
    yield "amazon, five classes of 100 and 26 of four", "webcam", drawn(amazon, [100] * 5 + [4] * 26, 1)
    yield "amazon, a long tail from 40 to 2", "webcam", drawn(amazon, tail, 2)
    yield "amazon, 15 of the 31 classes", "webcam", drawn(amazon, [20] * 15, 3)
    yield "amazon, three classes", "webcam", drawn(amazon, [50] * 3, 4)
    yield "amazon, two classes at 90:10", "webcam", drawn(amazon, [90, 10], 5)
    yield "amazon, two images a class", "webcam", drawn(amazon, [2] * 31, 6)
    yield "amazon, ten images a class", "webcam", drawn(amazon, [10] * 31, 7)
    yield "the same, and a tenth unknown", "webcam", drawn(amazon, [10] * 31, 7) + unknown
    yield "dslr, 15 of the 31 classes", "webcam", drawn(dslr, [12] * 15, 8)
    yield "dslr, a long tail", "webcam", drawn(dslr, [count // 2 for count in tail], 9)
    yield "webcam, no shift", "webcam", drawn(webcam, [6] * 31, 10)
    yield "sketches of amazon, ten a class", "webcam", sketched(drawn(amazon, [10] * 31, 11), out / "even")
    yield "sketches of amazon, 15 classes", "webcam", sketched(drawn(amazon, [14] * 15, 12), out / "half")
    yield "handwritten digits, five classes", "printed", drawn(handwritten, [60] * 5, 13)
    yield (
        "handwritten digits, a long tail",
        "printed",
        drawn(handwritten, [round(n) for n in np.geomspace(100, 4, 10)], 14),
    )
    yield "webcam, no shift, a long tail", "webcam", drawn(webcam, [count // 2 for count in tail], 15)


def main(office: Path, out: Path, seed: int) -> None:
    workspace, rows = Workspace(out, quiet=True), []
    printed, handwritten = write_digits(out / "digits")
    sources = {"webcam": (office / "webcam", OFFICE), "printed": (printed, DIGITS)}
    (lists := out / f"seed-{seed}").mkdir(exist_ok=True)
    for number, (name, source, images) in enumerate(targets(office, handwritten, lists, seed)):
        (file := lists / f"target-{number}.txt").write_text(
            "".join(f"{path} {label}\n" for path, label in images)
        )
        model = workspace.source(source, *sources[source])
        for method, chosen in METHODS.items():
            summary = read_scores(workspace.adapted(f"{number}-{method}", model, file, chosen))
            figures = {moment: round(summary[f"accuracy_{moment}"], 2) for moment in ("before", "after")}
            health = {key: summary["health"][key] for key in ("assumed_shares", "verdict")}
            rows.append({"target": name, "images": len(images), "method": method} | figures | health)
            print(*rows[-1].values(), sep=" | ", flush=True)
    with (RESULTS / f"targets-{seed}.csv").open("w", newline="") as results:
        writer = csv.DictWriter(results, rows[0], lineterminator="\n")
        writer.writeheader()
        writer.writerows(rows)


if __name__ == "__main__":
    main(Path(sys.argv[1]).absolute(), Path(sys.argv[2]).absolute(), int(sys.argv[3]))
