"""SHOT (Liang et al., 2020) as one would write it on timm, with nothing of this package.

    python -m benchmarks.shot_on_timm MODEL CLASSES IMAGE_LIST SEED ACCURACY

It has the paper's rates, schedule and 15 epochs, and the fastest plain settings: channels last, a fused
optimiser and, where it pays, bf16. The true labels stop it at the first labelling pass that reaches ACCURACY,
which no user could do. It prints each pass's accuracy.
"""

import os
import sys
from pathlib import Path

import timm
import torch
import torch.nn.functional as F
from PIL import Image
from timm.data import ImageNetInfo, create_transform, resolve_data_config
from torch.utils.data import DataLoader, Dataset
from torchvision import transforms

EPOCHS, BATCH, BACKBONE_RATE, PSEUDO_LABEL_WEIGHT = 15, 64, 1e-3, 0.3


class Images(Dataset):
    def __init__(self, paths, transform):
        self.paths, self.transform = paths, transform

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        return self.transform(Image.open(self.paths[index]).convert("RGB")), index


def head_rows(classes_file):
    """Each target class's rows in an ImageNet head, from lines of `ImageNet's name: the target's`."""
    names = [text.split(", ") for text in map(ImageNetInfo().index_to_description, range(1000))]
    rows = {}
    for line in Path(classes_file).read_text().splitlines():
        if not line.startswith("#"):
            theirs, ours = line.split(": ")
            row = next(at for at, synonyms in enumerate(names) if theirs in synonyms)
            rows.setdefault(ours, []).append(row)
    return rows


def centroid_labels(features, probs):
    features = F.normalize(F.pad(features, (0, 1), value=1))
    for _ in range(2):
        labels = (features @ F.normalize(probs.T @ features).T).argmax(dim=1)
        probs = F.one_hot(labels, probs.shape[1]).float()
    return labels


def main(name, classes_file, image_list, seed, wanted):
    torch.manual_seed(int(seed))
    on_gpu = torch.cuda.is_available()
    device = torch.device("cuda" if on_gpu else "cpu")
    bf16 = torch.cuda.is_bf16_supported(False) if on_gpu else torch.cpu._is_avx512_bf16_supported()
    model = timm.create_model(name, pretrained=True).to(device, memory_format=torch.channels_last)
    model.eval()  # with BatchNorm training too, as in SHOT's own code, this model ends below where it began
    head = model.get_classifier().requires_grad_(False)
    rows, paths = head_rows(classes_file), Path(image_list).read_text().splitlines()
    truth = torch.tensor([list(rows).index(Path(path).parent.name) for path in paths], device=device)

    how = resolve_data_config(model=model)
    size = how["input_size"][-1]
    augmented = transforms.Compose(
        [
            transforms.Resize((size * 8 // 7,) * 2),
            transforms.RandomCrop(size),
            transforms.RandomHorizontalFlip(),
            transforms.ToTensor(),
            transforms.Normalize(how["mean"], how["std"]),
        ]
    )
    workers = {"num_workers": min(12, os.cpu_count()), "persistent_workers": True, "pin_memory": True}
    training = DataLoader(Images(paths, augmented), BATCH, shuffle=True, **workers if on_gpu else {})
    labelling = DataLoader(
        Images(paths, create_transform(**how)), BATCH if on_gpu else 8, **workers if on_gpu else {}
    )
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    sgd = torch.optim.SGD(trained, BACKBONE_RATE, 0.9, weight_decay=1e-3, nesterov=True, fused=True)
    schedule = torch.optim.lr_scheduler.LambdaLR(
        sgd, lambda t: (1 + 10 * t / (EPOCHS * len(training))) ** -0.75
    )

    def forward(images):
        images = images.to(device, non_blocking=True, memory_format=torch.channels_last)
        with torch.autocast(device.type, torch.bfloat16, enabled=bf16):
            features = model.forward_head(model.forward_features(images), pre_logits=True)
        logits = head(features.float())
        return features.float(), torch.stack([logits[:, own].amax(dim=1) for own in rows.values()], dim=1)

    for epoch in range(EPOCHS + 1):
        with torch.no_grad():
            features, logits = map(torch.cat, zip(*(forward(images) for images, _ in labelling), strict=True))
        accuracy = 100 * (logits.argmax(dim=1) == truth).float().mean().item()
        print(accuracy, flush=True)
        if accuracy >= float(wanted) or epoch == EPOCHS:
            return
        labels = centroid_labels(features, logits.softmax(dim=1))
        for images, indices in training:
            logits = forward(images)[1]
            probs = logits.softmax(dim=1)
            entropy = -(probs * logits.log_softmax(dim=1)).sum(dim=1).mean()
            diversity = -(probs.mean(dim=0) * (probs.mean(dim=0) + 1e-5).log()).sum()
            (entropy - diversity + PSEUDO_LABEL_WEIGHT * F.cross_entropy(logits, labels[indices])).backward()
            sgd.step()
            sgd.zero_grad()
            schedule.step()


if __name__ == "__main__":
    main(*sys.argv[1:])
