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
from audoformer.data.image_set import open_images
from audoformer.data.loaders.decoder import open_decoder
from audoformer.data.loaders.pixels import PixelSource
from audoformer.data.sources import Source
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
from audoformer.settings import Settings, choose, resolve
from audoformer.settings.effects import NoEffect, check_effects

# For each kind, the usual number of images and the most.
_COUNTS = {"grad-cam": (4, 32), "attention": (3, 32), "tsne": (3000, 20_000)}
_Column = tuple[str, Sequence[np.ndarray], Sequence[str]]
"""A title, and a heat map and a caption for each image."""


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
    networks = {str(model): open_model(model, chosen, device=device)[0] for model in models}
    titles = ["/".join(Path(name).parts[-2:]) for name in networks]
    classes = next(iter(networks.values())).classes

    def first_images(location: str | Path) -> list[Source]:
        """`count` of the images. Their order, by a hash of the content, is a shuffle that repeats."""
        images = open_images(location, classes, resolved.skip_bad, reporter, "ignored")
        names = map(images.name, range(len(images)))
        # The figure may not replace one of the images that a list names.
        Destination(file.parent, plots.FIGURE, names, reporter, overwrite).require([file.name])
        return images.sources[:count]

    with reporter.showing_bars(), running(resolved):
        shown = first_images(data)
        if kind == "tsne":
            from_source = first_images(source) if source else []
            panels = []
            for title, network in zip(titles, networks.values(), strict=True):
                network.to(device)
                points, predicted = _tsne_points(network, shown + from_source, resolved, device, reporter)
                panels.append((title, points[: len(shown)], predicted[: len(shown)], points[len(shown) :]))
            drawn = plots.feature_maps(panels)
        else:
            columns: list[_Column] = []
            for title, network in zip(titles, networks.values(), strict=True):
                require_vit(network.backbone, f"`figure {kind}`")
                images = _model_inputs(network, shown).to(device)
                network.to(device)
                if kind == "attention":
                    columns += _attention(network, images)
                else:
                    columns.append(_grad_cam(title, network, images))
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


def _tsne_points(
    network: AudoFormer, sources: list[Source], settings: Settings, device: torch.device, reporter: Reporter
) -> tuple[np.ndarray, list[str]]:
    """Each image's place in the plane, and its predicted class."""
    if len(sources) < plots.FEWEST_TO_EMBED:
        raise InputError("t-SNE needs at least four images.")
    decoder = open_decoder(sources, [network.preprocessing], settings, device, reporter)
    (embeddings,) = embed([network], PixelSource(sources, decoder).batches(), settings, reporter)
    with torch.no_grad():
        features, logits = network.classify(embeddings.to(device))
    predicted = [network.classes[index] for index in logits.argmax(dim=1).tolist()]
    return plots.embedded(F.normalize(features).cpu().numpy()), predicted


def _model_inputs(network: AudoFormer, sources: list[Source]) -> Tensor:
    inputs = []
    for source in sources:
        with opened(source) as picture:
            inputs.append(network.preprocess(picture))
    return torch.stack(inputs)


def _grad_cam(title: str, model: AudoFormer, images: Tensor) -> _Column:
    with torch.no_grad():
        confidences, labels = (part.tolist() for part in model(images).softmax(dim=1).max(dim=1))
    captions = [f"{model.classes[label]} {sure:.0%}" for label, sure in zip(labels, confidences, strict=True)]
    return title, list(saliency.grad_cam(model, images)), captions


def _attention(model: AudoFormer, images: Tensor) -> list[_Column]:
    titles = [f"block {number + 1}" for number in range(model.backbone.depth)] + ["fused"]
    maps = saliency.attention_maps(model, images)
    return [(title, list(column), [""] * len(images)) for title, column in zip(titles, maps, strict=True)]
