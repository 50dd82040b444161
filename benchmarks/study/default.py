"""The default beside SHOT, and beside itself with the paper's parts, on the PACS parts and the digits.

    python -m benchmarks.study.default DATA WORK [--seeds 0 1 2] [--rows ...] [--tasks ...]

DATA holds pacs/. WORK keeps samples, source models, cached views and the banks that `benchmarks.study.labels`
reads. Cells that results/study-default.jsonl lacks are run and added to it.
"""

import argparse
import time
from itertools import permutations, product
from pathlib import Path
from typing import NamedTuple

from safetensors.torch import load_file, save_file

from audoformer.data.digits import write_digits
from audoformer.methods.audoformer import AudoFormerMethod
from audoformer.methods.shot import Shot
from audoformer.methods.source import SourceTraining
from audoformer.settings import DEMO, resolve
from benchmarks.study import cells, variants
from benchmarks.study.cells import accuracy

PACS = {"P": "photo", "A": "art_painting", "S": "sketch"}
TASKS = [*map("-".join, permutations(PACS, 2)), "digits"]
ON_PACS = {"backbone": "facebook/dinov2-small", "image_size": 84, "train_blocks": 2}
DIGITS_PER_CLASS = 60


class Row(NamedTuple):
    method: type
    changes: dict
    adm: bool = False
    """Whether the source model is trained with one."""


ROWS = {
    "no ADM": Row(AudoFormerMethod, {"beta": 0.0}),
    "shot, refit": Row(variants.ShotWithRefit, {}),
    "shot": Row(Shot, {}),
    "head alone": Row(AudoFormerMethod, {"beta": 0.0, "epochs": 0}),
    "ADM and MMD": Row(AudoFormerMethod, {"beta": 0.1}, adm=True),
    "MMD on whole banks": Row(variants.WholeBanks, {"beta": 0.1}),
    "MMD, balanced": Row(variants.Balanced, {"beta": 1.0}),
    "MMD, contrastive": Row(variants.Contrastive, {"beta": 1.0}),
}


def domains(data, work, task):
    """The source's folder, the target's, and the task's settings."""
    if task != "digits":
        return *(data / "pacs" / PACS[letter] for letter in task.split("-")), ON_PACS
    written = work / "printed", work / "handwritten"
    written = written if written[1].exists() else write_digits(work)
    return *(cells.sample(domain, work, part=slice(DIGITS_PER_CLASS)) for domain in written), DEMO


def source_model(folder, work, settings):
    model = cells.untrained(settings, folder)
    file = work / f"default-{folder.name}-{settings.seed}-{'adm' if settings.adm else 'plain'}.safetensors"
    if not file.exists():
        images = cells.images_in(folder, model.preprocessing)
        cells.train(SourceTraining(model, settings, cells.world().device, images.labels), images)
        save_file({key: part.contiguous() for key, part in model.changing_state().items()}, file)
    model.load_state_dict(load_file(file), strict=False)
    return model


def measure(data, work, task, seed, row):
    source, target, chosen = domains(data, work, task)
    chosen = chosen | {"seed": seed, "adm": row.adm, "cache_dir": str(work / "views")}
    model = source_model(source, work, resolve(chosen))
    images = cells.images_in(target, model.preprocessing)
    method = row.method(model, resolve(chosen | row.changes), cells.world().device, len(images))
    before, after = cells.train(method, images)
    if row.adm:
        banks = {name: part.contiguous() for name, part in before.present().items()}
        save_file(banks | {"labels": images.labels}, work / f"banks-{task}-{seed}.safetensors")
    return {
        "before": accuracy(before.logits, images.labels),
        "accuracy": accuracy(after.logits, images.labels),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("work", type=Path)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=list(ROWS))
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=TASKS)
    asked, results = parser.parse_args(), cells.Results("default")
    for seed, row, task in product(asked.seeds, asked.rows, asked.tasks):
        cell = {"task": task, "seed": seed, "row": row}
        if not results.has(cell):
            started = time.process_time()
            figures = measure(asked.data, asked.work, task, seed, ROWS[row])
            results.add(cell | figures | {"cpu_seconds": round(time.process_time() - started)})


if __name__ == "__main__":
    main()
