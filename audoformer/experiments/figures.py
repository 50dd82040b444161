"""The paper's Figures 3 to 5, for any runs."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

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


class _ImageCount(NamedTuple):
    default: int
    limit: int


_IMAGE_COUNTS = {
    "grad-cam": _ImageCount(4, 32),
    "attention": _ImageCount(3, 32),
    "tsne": _ImageCount(3000, 20_000),
}


class _Column(NamedTuple):
    """One column of a figure, with a heat map and a caption for each image."""

    title: str
    heat_maps: Sequence[np.ndarray]
    captions: Sequence[str]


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
    chosen = choose(settings, None, "predict")
    reporter = Reporter(quiet)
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
    classes = next(iter(networks.values())).classes

    def sample_of(location: str | Path) -> list[Source]:
        """A fixed random sample of `count` images, since a set is sorted by a hash of their content."""
        images = open_images(location, classes, resolved.skip_bad, reporter, "ignored")
        names = map(images.name, range(len(images)))
        # The figure may not replace one of the images that a list names.
        Destination(file.parent, plots.FIGURE, names, reporter, overwrite).require([file.name])
        return images.sources[:count]

    with reporter.showing_bars(), running(resolved):
        images = sample_of(data)
        if kind == "tsne":
            source_images = sample_of(source) if source else []
            drawn = _tsne_figure(networks, images, source_images, resolved, device, reporter)
        else:
            drawn = _heat_map_figure(kind, networks, images, device)
        destination.write({file.name: plots.as_file(drawn, file.suffix)})


def _checked_count(kind: str, model_count: int, source: str | Path | None, count: int | None) -> int:
    """Check that the arguments suit this kind of figure, and return the number of images to show."""
    if kind not in _IMAGE_COUNTS:
        raise InputError(f"The figure must be one of {', '.join(_IMAGE_COUNTS)}, not '{kind}'.")
    if source is not None and kind != "tsne":
        raise InputError("--source has an effect only on tsne.")
    if kind == "attention" and model_count != 1:
        raise InputError("Give one --model.")
    if model_count == 0:
        raise InputError("Give one --model or more.")
    default, limit = _IMAGE_COUNTS[kind]
    if count is None:
        return default
    if not 1 <= count <= limit:
        raise InputError(f"--count must be from 1 to {limit:,} for {kind}.")
    return count


def _title_of(model: str) -> str:
    """The last two parts of a model's path."""
    return "/".join(Path(model).parts[-2:])


def _tsne_figure(
    networks: Mapping[str, AudoFormer],
    target: list[Source],
    source: list[Source],
    settings: Settings,
    device: torch.device,
    reporter: Reporter,
) -> Any:
    """A panel for each model, which shows the target's and the source's images in one plane."""
    count = len(target)
    panels = []
    for name, network in networks.items():
        network.to(device)
        points, predicted = _tsne_points(network, target + source, settings, device, reporter)
        panels.append((_title_of(name), points[:count], predicted[:count], points[count:]))
    return plots.feature_maps(panels)


def _heat_map_figure(
    kind: str, networks: Mapping[str, AudoFormer], sources: list[Source], device: torch.device
) -> Any:
    """A row for each image. The columns are the models' Grad-CAM, or one model's attention in each block."""
    columns: list[_Column] = []
    for name, network in networks.items():
        require_vit(network.backbone, f"`figure {kind}`")
        images = _model_inputs(network, sources).to(device)
        network.to(device)
        if kind == "attention":
            columns += _attention(network, images)
        else:
            columns.append(_grad_cam(_title_of(name), network, images))
    pictures = saliency.as_pictures(network, images)  # as the last model sees them
    return plots.plot_heat_maps(pictures, columns)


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
        confidences, labels = model(images).softmax(dim=1).max(dim=1)
    captions = [
        f"{model.classes[label]} {confidence:.0%}"
        for label, confidence in zip(labels.tolist(), confidences.tolist(), strict=True)
    ]
    return _Column(title, list(saliency.grad_cam(model, images)), captions)


def _attention(model: AudoFormer, images: Tensor) -> list[_Column]:
    titles = [f"block {number + 1}" for number in range(model.backbone.depth)] + ["fused"]
    maps = saliency.attention_maps(model, images)
    no_captions = [""] * len(images)
    return [_Column(title, list(column), no_captions) for title, column in zip(titles, maps, strict=True)]
