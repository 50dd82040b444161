"""What should become of a convolutional network's BatchNorm statistics when its last stage trains?

    python -m benchmarks.batch_norm WEBCAM

WEBCAM has the class folders that ImageNet shares. A ResNet-18 adapts to them all, and to five alone, and is
scored on them all. Its statistics are kept, as the product does, or first estimated anew on the target.
"""

import sys
import tempfile
from pathlib import Path

import timm
import torch
from PIL import Image

import audoformer

CLASSES = Path(__file__).parent.parent / "docs" / "office31-classes.txt"
RENEWED = {"kept": None, "renewed in the last stage": "layer4", "renewed everywhere": ""}


@torch.no_grad()
def renew_statistics(module, prefix, paths):
    for name, layer in module.named_modules():
        if isinstance(layer, torch.nn.BatchNorm2d) and name.startswith(prefix):
            layer.reset_running_stats()
            layer.train().momentum = None
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(module))
    for batch in torch.randperm(len(paths), generator=torch.Generator().manual_seed(0)).split(64):
        module(torch.stack([transform(Image.open(paths[at]).convert("RGB")) for at in batch]))


def main(webcam):
    folders = sorted(Path(webcam).absolute().iterdir())
    for target, shown in {"all classes": folders, "five classes": folders[::5]}.items():
        paths = [path for folder in shown for path in sorted(folder.iterdir())]
        for policy, prefix in RENEWED.items():
            module = timm.create_model("resnet18.a1_in1k", pretrained=True).eval()
            if prefix is not None:
                renew_statistics(module, prefix, paths)
            with tempfile.TemporaryDirectory() as out:
                audoformer.adapt(module, paths, out, classes=CLASSES, train_blocks=1, quiet=True)
                accuracy = audoformer.evaluate(out, webcam, quiet=True).accuracy
            print(f"{target} | {policy} | {accuracy:.1f}", flush=True)


if __name__ == "__main__":
    main(sys.argv[1])
