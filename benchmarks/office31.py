"""The six tasks of Office-31: a linear probe on the frozen ViT-B, adapted with and without a guide.

    python -m benchmarks.office31 OFFICE31 [--no-guide]

Each task is adapted by the shipped networks, and by the committed fold that was trained without Office-31.
The encoders run in bf16, by their own library.
"""

import argparse
import itertools
from collections import defaultdict
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
import transformers
from PIL import Image
from torch import Tensor

from audoformer import Adapter
from audoformer.models.probe import fit_probe
from benchmarks.suite import folds
from benchmarks.suite.cuts import accuracy

MODEL = "google/vit-base-patch16-224"
GUIDE = "google/siglip-base-patch16-224"
DOMAINS = ("amazon", "dslr", "webcam")
BATCH = 8
LABEL_SMOOTHING = 0.1


class Domain(NamedTuple):
    embeddings: Tensor
    labels: Tensor
    guide: dict[str, Tensor]
    """The guide's arguments to `Adapter.fit`. Empty without a guide."""


def batches(paths, side):
    for start in range(0, len(paths), BATCH):
        images = [
            Image.open(path).convert("RGB").resize((side, side)) for path in paths[start : start + BATCH]
        ]
        yield (torch.tensor(np.stack(images)) / 127.5 - 1).permute(0, 3, 1, 2).bfloat16()


def model_embeddings(paths):
    """The class token of the centre 224 pixels of 256."""
    vit = transformers.AutoModel.from_pretrained(MODEL, dtype=torch.bfloat16)
    tokens = [
        vit(pixels[..., 16:240, 16:240]).last_hidden_state[:, 0].float() for pixels in batches(paths, 256)
    ]
    return torch.cat(tokens)


def guide_outputs(paths, classes):
    guide = transformers.AutoModel.from_pretrained(GUIDE)
    prompts = [f"a photo of a {name.replace('_', ' ')}." for name in classes]
    processor = transformers.AutoProcessor.from_pretrained(GUIDE)
    tokens = processor(text=prompts, padding="max_length", return_tensors="pt")
    texts = F.normalize(guide.text_model(**tokens).pooler_output)
    vision = guide.vision_model.bfloat16()
    embeddings = torch.cat([vision(pixels).pooler_output.float() for pixels in batches(paths, 224)])
    return {"guide_embeddings": embeddings, "guide_logits": F.normalize(embeddings) @ texts.T}


@torch.no_grad()
def encode(folder, with_guide):
    classes = sorted(path.name for path in folder.iterdir() if path.is_dir())
    paths = sorted(folder.glob("*/*.jpg"))
    labels = torch.tensor([classes.index(path.parent.name) for path in paths])
    return Domain(model_embeddings(paths), labels, guide_outputs(paths, classes) if with_guide else {})


def accuracies(source, target):
    """The target's accuracy under a probe of the source, before and after each kind of adaptation."""
    one_hot = F.one_hot(source.labels).float()
    classes = one_hot.shape[1]
    smoothed = (1 - LABEL_SMOOTHING) * one_hot + LABEL_SMOOTHING / classes
    probe = fit_probe(source.embeddings, torch.zeros_like(smoothed), smoothed)
    logits = probe.apply(target.embeddings, torch.zeros(len(target.labels), classes))

    def adapted(**evidence):
        adapter = Adapter().fit(target.embeddings, logits, **evidence)
        return accuracy(adapter.predict_proba(target.embeddings, logits), target.labels)

    found = {"source only": accuracy(logits, target.labels), "shipped networks": adapted()}
    with folds.networks_without("office"):
        found["the fold without Office-31"] = adapted()
    if target.guide:
        found["shipped networks, with a guide"] = adapted(**target.guide)
        with folds.networks_without("office"):
            found["the fold without Office-31, with a guide"] = adapted(**target.guide)
    return found


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("root", type=Path, help="holds DOMAIN/CLASS/*.jpg")
    parser.add_argument("--no-guide", action="store_true", help="halves the time")
    given = parser.parse_args()
    domains = {name: encode(given.root / name, with_guide=not given.no_guide) for name in DOMAINS}
    tasks = list(itertools.permutations(DOMAINS, 2))
    table = defaultdict(list)
    for source, target in tasks:
        for row, figure in accuracies(domains[source], domains[target]).items():
            table[row].append(figure)
    print("", *(f"{source}-{target}" for source, target in tasks), "mean", sep=" | ")
    for row, figures in table.items():
        print(row, *(f"{figure:.1f}" for figure in [*figures, fmean(figures)]), sep=" | ")


if __name__ == "__main__":
    main()
