"""The paper's Figures 3 to 5, for any runs."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from audoformer.core.caller_state import default_torch_state
from audoformer.data.decoding import opened
from audoformer.data.image_set import ImageSet, open_images
from audoformer.data.loaders.decoder import open_decoder
from audoformer.data.loaders.pixels import PixelSource
from audoformer.errors import InputError
from audoformer.jobs.machine import check_machine, running
from audoformer.models.embedding.embed import embed
from audoformer.models.network import AudoFormer
from audoformer.models.vit_backbone import require_vit
from audoformer.reporting import Reporter
from audoformer.reports import plots, saliency
from audoformer.runs.destination import Destination
from audoformer.runs.inputs import input_files
from audoformer.runs.opening import open_model
from audoformer.settings import choose, resolve
from audoformer.settings.effects import NoEffect, check_effects

# For each kind, the usual number of images and the most.
_COUNTS = {"grad-cam": (4, 32), "attention": (3, 32), "tsne": (3000, 20_000)}


@default_torch_state()
def figure(
    kind: str,
    models: Sequence[str | Path],
    data: str | Path,
    out: str | Path,
    *,
    source: str | Path | None = None,
    count: int | None = None,
    overwrite: bool = False,
    quiet: bool = False,
    **settings: Any,
) -> None:
    """Draw `kind` for the models side by side, on `count` of the images.

    `overwrite` sets an earlier figure aside if it was edited since.
    """
    file = Path(out).expanduser()
    count = _checked_count(kind, len(models), source, count)
    if file.suffix.lower() not in plots.FORMATS or file.is_dir():
        raise InputError(f"--out must name a {', '.join(plots.FORMATS)} file, not {out}.")
    chosen, reporter = choose(settings, None, "predict"), Reporter(quiet)
    inputs = input_files(chosen, data, source)
    destination = Destination(file.parent, plots.FIGURE, inputs, reporter, overwrite)
    destination.require([file.name])
    if kind != "tsne":
        why = f"on `figure {kind}`, which runs its few images as one batch in fp32"
        for warning in check_effects(chosen, [NoEffect(("batch_size", "precision", "loader"), why)]):
            reporter.warn(warning)
    resolved = resolve(chosen)
    device = check_machine(resolved, reporter)
    networks = {str(model): open_model(model, chosen)[0] for model in models}
    titles = ["/".join(Path(name).parts[-2:]) for name in networks]
    classes = next(iter(networks.values())).classes

    def sample(location: str | Path) -> tuple[ImageSet, list[int]]:
        # The content order is as good as a shuffle, and the same every time.
        images = open_images(location, classes, resolved.skip_bad, reporter, "ignored")
        read = map(images.name, range(len(images)))
        Destination(file.parent, plots.FIGURE, read, reporter, overwrite).require([file.name])
        return images, list(range(len(images)))[:count]

    with reporter.showing_bars(), running(resolved):
        target, shown = sample(data)
        if kind == "tsne":
            sets, panels = [(target, shown), *([sample(source)] if source else [])], []
            for title, network in zip(titles, networks.values(), strict=True):
                embeddings = []
                for part, indices in sets:
                    decoder = open_decoder(part.sources, [network.preprocessing], resolved, device, reporter)
                    batches = PixelSource(part.sources, decoder).batches(torch.tensor(indices))
                    embeddings += embed([network.to(device)], batches, resolved, reporter)
                with torch.no_grad():
                    features, logits = network.classify(torch.cat(embeddings).to(device))
                points = _embedded(features)
                predicted = [network.classes[at] for at in logits.argmax(dim=1).tolist()]
                panels.append((title, points[: len(shown)], predicted[: len(shown)], points[len(shown) :]))
            destination.write({file.name: plots.as_file(plots.feature_maps(panels), file.suffix)})
            return
        columns: list[tuple[str, Sequence[np.ndarray], Sequence[str]]] = []
        for title, network in zip(titles, networks.values(), strict=True):
            require_vit(network.backbone, f"`figure {kind}`")
            pixels = []
            for at in shown:
                with opened(target.sources[at]) as picture:
                    pixels.append(network.preprocess(picture))
            images = torch.stack(pixels).to(device)
            network.to(device)
            columns += (
                _attention(network, images) if kind == "attention" else [_grad_cam(title, network, images)]
            )
        drawn = plots.plot_heat_maps(saliency.as_pictures(network, images), columns)
        destination.write({file.name: plots.as_file(drawn, file.suffix)})


def _checked_count(kind: str, models: int, source: str | Path | None, count: int | None) -> int:
    if kind not in _COUNTS:
        raise InputError(f"The figure must be one of {', '.join(_COUNTS)}, not '{kind}'.")
    if source is not None and kind != "tsne":
        raise InputError("--source has an effect only on tsne.")
    if models == 0 or (kind == "attention" and models > 1):
        raise InputError("Give one --model" + ("." if kind == "attention" else " or more."))
    usual, most = _COUNTS[kind]
    if count is not None and not 1 <= count <= most:
        raise InputError(f"--count must be from 1 to {most:,} for {kind}.")
    return count or usual


def _embedded(features: Tensor) -> np.ndarray:
    if len(features) < plots.FEWEST_TO_EMBED:
        raise InputError("t-SNE needs at least four images.")
    return plots.embedded(F.normalize(features).cpu().numpy())


def _grad_cam(title: str, model: AudoFormer, images: Tensor) -> tuple[str, list[np.ndarray], list[str]]:
    with torch.no_grad():
        confidences, labels = (part.tolist() for part in model(images).softmax(dim=1).max(dim=1))
    captions = [f"{model.classes[label]} {sure:.0%}" for label, sure in zip(labels, confidences, strict=True)]
    return title, list(saliency.grad_cam(model, images)), captions


def _attention(model: AudoFormer, images: Tensor) -> list[tuple[str, list[np.ndarray], list[str]]]:
    titles = [f"block {number + 1}" for number in range(model.backbone.depth)] + ["fused"]
    maps = saliency.attention_maps(model, images)
    return [(title, list(column), [""] * len(images)) for title, column in zip(titles, maps, strict=True)]
