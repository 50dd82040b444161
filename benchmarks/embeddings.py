"""Encodes the benchmark's images once, so that experiments on the core take seconds.

    python -m benchmarks.embeddings DATA OUT ENCODER [DOMAIN ...]

DATA holds `office31` and `pacs`. Each domain becomes OUT/ENCODER-DOMAIN.safetensors, with `embeddings`,
`labels` and, from an encoder that knows names, `logits`. Rows are in the order of the sorted paths. The
encoders are run by their own libraries, so nothing here depends on the code that is being measured.
"""

import json
import sys
from functools import partial
from pathlib import Path

import timm
import torch
import transformers
from PIL import Image
from safetensors.torch import save_file

from audoformer.data.digits import write_digits

DOMAINS = {
    "office31": ("webcam", "dslr", "amazon"),
    "pacs": ("photo", "art_painting", "sketch"),
    "digits": ("printed", "handwritten"),
}


def resnet18(classes):
    """Its logits are ImageNet's."""
    model = timm.create_model("hf-hub:timm/resnet18.a1_in1k", pretrained=True).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))

    def encode(images):
        pixels = torch.stack([transform(image) for image in images])
        embeddings = model.forward_head(model.forward_features(pixels), pre_logits=True)
        return {"embeddings": embeddings, "logits": model.fc(embeddings)}

    return encode


def class_token(name, side, margin, classes):
    """Of the centre of a square of `side` + 2 * `margin` pixels."""
    model = transformers.AutoModel.from_pretrained(name)
    processor = transformers.AutoImageProcessor.from_pretrained(name)

    def encode(images):
        size = dict.fromkeys(("height", "width"), side + 2 * margin)
        pixels = processor(images, size=size, do_center_crop=False, return_tensors="pt")["pixel_values"]
        centre = slice(margin, margin + side)
        return {"embeddings": model(pixels[..., centre, centre]).last_hidden_state[:, 0]}

    return encode


def siglip(classes):
    name = "google/siglip-base-patch16-224"
    model, processor = (
        kind.from_pretrained(name) for kind in (transformers.AutoModel, transformers.AutoProcessor)
    )
    prompts = [f"a photo of a {label.replace('_', ' ')}." for label in classes]
    tokens = processor(text=prompts, padding="max_length", return_tensors="pt")
    texts = torch.nn.functional.normalize(model.text_model(**tokens).pooler_output)

    def encode(images):
        embeddings = model.vision_model(**processor(images=images, return_tensors="pt")).pooler_output
        cosines = torch.nn.functional.normalize(embeddings) @ texts.T
        return {"embeddings": embeddings, "logits": model.logit_scale.exp() * cosines + model.logit_bias}

    return encode


ENCODERS = {
    "resnet18": resnet18,
    "dinov2": partial(class_token, "facebook/dinov2-small", 112, 0),
    "vit": partial(class_token, "google/vit-base-patch16-224", 224, 16),
    "siglip": siglip,
}


@torch.no_grad()
def write_domain(folder, encoder, file):
    paths = sorted(folder.glob("*/*.*"))
    classes = sorted({path.parent.name for path in paths})
    encode = ENCODERS[encoder](classes)
    batches = [
        encode([Image.open(path).convert("RGB") for path in paths[start : start + 8]])
        for start in range(0, len(paths), 8)
    ]
    tensors = {key: torch.cat([batch[key] for batch in batches]).half() for key in batches[0]}
    labels = torch.tensor([classes.index(path.parent.name) for path in paths])
    save_file(tensors | {"labels": labels}, file, {"classes": json.dumps(classes)})


def main(data, out, encoder, *domains):
    data, out = Path(data), Path(out)
    if not (out / "digits").exists():
        write_digits(out / "digits")
    folders = {
        domain: (out if name == "digits" else data) / name / domain
        for name, its_domains in DOMAINS.items()
        for domain in its_domains
    }
    for domain in domains or folders:
        if not (file := out / f"{encoder}-{domain}.safetensors").exists():
            write_domain(folders[domain], encoder, file)
            print(file, flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
