"""The six tasks of Office-31: a linear probe on the frozen ViT-B, adapted with and without a guide.

    python -m benchmarks.office31 OFFICE31 [WEIGHTS]

WEIGHTS take the place of the core's own. The encoders run in bf16, by their own library.
"""

import itertools
import sys
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
import transformers
from PIL import Image

from audoformer import Adapter
from audoformer.core import weights
from audoformer.models.probe import fit_probe

GUIDE = "google/siglip-base-patch16-224"


def pixels(paths, side):
    pictures = np.stack([Image.open(path).convert("RGB").resize((side, side)) for path in paths])
    return (torch.tensor(pictures) / 127.5 - 1).permute(0, 3, 1, 2).bfloat16()


@torch.no_grad()
def domains(root):
    """Each one's name, with its embeddings, its labels and the guide's outputs."""
    vit = transformers.AutoModel.from_pretrained("google/vit-base-patch16-224", dtype=torch.bfloat16)
    guide, classes = (
        transformers.AutoModel.from_pretrained(GUIDE),
        sorted(p.name for p in root.glob("dslr/*")),
    )
    prompts = [f"a photo of a {name.replace('_', ' ')}." for name in classes]
    tokens = transformers.AutoProcessor.from_pretrained(GUIDE)(
        text=prompts, padding="max_length", return_tensors="pt"
    )
    texts, tower = F.normalize(guide.text_model(**tokens).pooler_output), guide.vision_model.bfloat16()
    for name in ("amazon", "dslr", "webcam"):
        paths = sorted(root.glob(f"{name}/*/*.jpg"))
        batches = [paths[at : at + 8] for at in range(0, len(paths), 8)]
        own = torch.cat(
            [vit(pixels(batch, 256)[..., 16:240, 16:240]).last_hidden_state[:, 0] for batch in batches]
        )
        guides = torch.cat([tower(pixels(batch, 224)).pooler_output for batch in batches]).float()
        labels = torch.tensor([classes.index(path.parent.name) for path in paths])
        yield (
            name,
            (
                own.float(),
                labels,
                {"guide_embeddings": guides, "guide_logits": F.normalize(guides) @ texts.T},
            ),
        )


def main(root, file=weights.FILE):
    weights.FILE, encoded = Path(file), dict(domains(Path(root)))
    print("task | source only | adapted | with a guide")
    for source, target in itertools.permutations(encoded, 2):
        targets = F.one_hot(encoded[source][1]).float()
        probe = fit_probe(encoded[source][0], 0 * targets, 0.9 * targets + 0.1 / targets.shape[1])
        embeddings, labels, guide = encoded[target]
        logits = probe.apply(embeddings, torch.zeros(len(labels), targets.shape[1]))
        adapted = [
            Adapter().fit(embeddings, logits, **given).predict(embeddings, logits) for given in ({}, guide)
        ]
        accuracies = (
            100 * (predicted == labels).float().mean() for predicted in (logits.argmax(dim=1), *adapted)
        )
        print(f"{source}-{target}", *(f"{accuracy:.1f}" for accuracy in accuracies), sep=" | ")


if __name__ == "__main__":
    main(*sys.argv[1:])
