"""`--preset paper` with every block training and fresh views: Tables 4 and 5, and what each part does.

    python -m benchmarks.study.recipe DATA WORK [--protocol small] [--seeds 0 1 2] [--rows ...] [--tasks ...]

DATA holds office31/ and pacs/. WORK keeps samples and source models. Cells that
results/study-recipe.jsonl lacks are run and added to it.
"""

import argparse
import time
from itertools import product
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors.torch import load_file, save_file

from audoformer.core.centroids import assign_to_centroids
from audoformer.methods import adaptation
from audoformer.methods.source import SourceTraining
from audoformer.settings import resolve
from benchmarks.study import cells
from benchmarks.study.cells import accuracy, percent

# The classes that Office-31 shares with Caltech-256.
OFFICE_10 = "back_pack bike calculator headphones keyboard laptop_computer monitor mouse mug projector"
TASKS = {"A-W": ("office31/amazon", "office31/webcam"), "P-A": ("pacs/photo", "pacs/art_painting")}


class Protocol(NamedTuple):
    settings: dict
    office_classes: list[str] | None = None
    source_images: int | None = None
    target_images: int | None = None


# At the preset's 0.1, SGD wrecks DINOv2's patch embedding within an epoch. Chosen on held-out source images.
_DINO = {"backbone": "facebook/dinov2-small", "epochs": 15, "backbone_lr_scale": 0.001}
_SHORT = _DINO | {"source_epochs": 6, "batch_size": 32}
PROTOCOLS = {
    "small": Protocol(_SHORT | {"image_size": 70}, OFFICE_10.split(), 280, 120),
    "whole": Protocol(_DINO | {"image_size": 84, "source_epochs": 15}),
    "published": Protocol({}),
}
SOURCES = {"source": {"adm": True}, "source, no ADM": {"adm": False}}
ADAPTATIONS = {
    "paper": {},
    "shot": {"method": "shot"},
    "im": {"method": "im", "live_banks": True},  # it reads no bank, so a pass to fill them would be wasted
    "no MMD": {"beta": 0.0},
    "shot++": {"method": "shot++"},
}


def watched(method_class, truth):
    """The same method, noting figures against the `truth`, which none of its own code sees."""

    class Watched(method_class):
        def start(self):
            super().start()
            self.figures, self._gradients_due = {}, False

        def note(self, **figures):
            for name, figure in figures.items():
                self.figures.setdefault(name, []).append(figure)

        def refresh(self, epoch, observe):
            logged = super().refresh(epoch, observe)
            banks = self.banks.map(torch.Tensor.cpu)
            if epoch == 0 or not self.settings.live_banks:
                self.note(by_epoch=accuracy(banks.logits, truth))
            if hasattr(self, "labels"):
                right = self.labels.cpu() == truth
                self.note(labels=percent(right[self.labels.cpu() >= 0]))
            if hasattr(self, "easy"):
                easy = self.easy.cpu()
                previous = self.previous if epoch else None
                own, self.previous = assign_to_centroids(
                    banks.features, banks.logits, previous, self.settings.centroid_momentum
                )
                self.note(
                    adm=accuracy(banks.aux_logits, truth),
                    easy_share=percent(easy),
                    easy_purity=percent(right[easy]),
                    hard_voted=percent(right[~easy]),
                    hard_unvoted=percent((own == truth)[~easy]),
                )
            self._gradients_due = epoch in (0, self.epochs // 2, self.epochs - 1)
            return logged

        def losses(self, step):
            terms = super().losses(step)
            if self._gradients_due and "cmk" in terms:
                trained = [weight for weight in self.model.parameters() if weight.requires_grad]
                for name, weight in {"im": 1, "cst": self.settings.alpha, "cmk": self.settings.beta}.items():
                    parts = torch.autograd.grad(terms[name], trained, retain_graph=True, allow_unused=True)
                    norm = torch.stack([part.norm() for part in parts if part is not None]).norm()
                    self.note(**{f"gradient_{name}": round(weight * float(norm), 4)})
            self._gradients_due = False
            return terms

    return Watched


class Pair:
    """One task under one seed, which draws the images too. All its rows start from one source model."""

    def __init__(self, data, work, protocol, task, seed):
        self.protocol, self.seed = PROTOCOLS[protocol], seed
        self.stem = work / f"recipe-{protocol}-{task}-{seed}"
        source, target = (data / domain for domain in TASKS[task])
        classes = self.protocol.office_classes if source.parent.name == "office31" else None
        count = len(classes or list(source.iterdir()))
        known, seen = (total and total // count for total in self.protocol[2:])

        def drawn(domain, *part):
            return cells.sample(domain, work, seed, slice(*part), classes)

        self.source, self.target, self.domain = drawn(source, known), drawn(target, seen), drawn(target, None)
        self.unseen_source = drawn(source, known, known + known // 2) if known else None

    def settings(self, changes):
        return resolve({"preset": "paper", "seed": self.seed, **self.protocol.settings, **changes})

    def source_row(self, row):
        settings = self.settings(SOURCES[row])
        model = cells.untrained(settings, self.source)
        images = cells.images_in(self.source, model.preprocessing)
        method = SourceTraining(model, settings, cells.world().device, images.labels)
        held, labels = cells.train(method, images)[1], images.labels[method.eval_indices]
        if settings.adm:
            save_file({key: part.contiguous() for key, part in model.state_dict().items()}, self.stem)
        if self.unseen_source:
            held, labels = self.scored(model, settings, self.unseen_source)
        outputs, truth = self.scored(model, settings, self.domain)
        figures = {"source": accuracy(held.logits, labels), "accuracy": accuracy(outputs.logits, truth)}
        if settings.adm:
            figures["adm_source"] = accuracy(held.aux_logits, labels)
            figures["adm_target"] = accuracy(outputs.aux_logits, truth)
        return figures

    def adapted_row(self, row):
        # Another processor rounds differently, so a model that is trained again is scored again.
        rebuilt = {} if self.stem.exists() else {"rebuilt_source": self.source_row("source")}
        model = cells.untrained(self.settings(SOURCES["source"]), self.source)
        model.load_state_dict(load_file(self.stem))
        settings, images = self.settings(ADAPTATIONS[row]), cells.images_in(self.target, model.preprocessing)
        method_class = watched(adaptation(settings.method), images.labels)
        method = method_class(model, settings, cells.world().device, len(images))
        method.note(by_epoch=accuracy(cells.train(method, images)[1].logits, images.labels))
        outputs, truth = self.scored(model, settings, self.domain)
        return {"accuracy": accuracy(outputs.logits, truth), **method.figures, **rebuilt}

    def scored(self, model, settings, folder):
        images = cells.images_in(folder, model.preprocessing)
        return cells.outputs_of(model, settings, images), images.labels


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("work", type=Path)
    parser.add_argument("--protocol", choices=PROTOCOLS, default="small")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--rows", nargs="+", choices=SOURCES | ADAPTATIONS, default=[*SOURCES, *ADAPTATIONS])
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    asked, results = parser.parse_args(), cells.Results("recipe")
    for seed, row, task in product(asked.seeds, asked.rows, asked.tasks):
        cell = {"protocol": asked.protocol, "task": task, "seed": seed, "row": row}
        if not results.has(cell):
            started, pair = time.process_time(), Pair(asked.data, asked.work, asked.protocol, task, seed)
            figures = pair.source_row(row) if row in SOURCES else pair.adapted_row(row)
            results.add(cell | figures | {"cpu_seconds": round(time.process_time() - started)})


if __name__ == "__main__":
    main()
