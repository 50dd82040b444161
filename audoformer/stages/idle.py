"""The settings that a stage takes but, with this model and these other settings, has no use for."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from audoformer.methods.audoformer import AudoFormerMethod
from audoformer.methods.shared.base import Adaptation, Method
from audoformer.methods.source import SourceTraining
from audoformer.reporting import Reporter
from audoformer.settings import flag

_OF_ANY_STEP = ("lr", "momentum", "weight_decay", "flip", "compile", "tensorboard")
_OF_THE_BACKBONES_STEP = ("backbone_lr_scale", "grad_checkpoint")
_OF_ADAPTATIONS_STEP = ("alpha", "beta", "easy_samples", "adm_loss", "live_banks", "centroid_momentum")

Rules = Iterator[tuple[Sequence[str], str]]
"""Settings, and the words that end "... has no effect"."""


def idle_settings(methods: Sequence[Method]) -> dict[str, str]:
    """Why each is idle in a stage of these phases. Of several causes, the first is the one to mend."""
    rules = [*_of_the_stage(methods), *_of_the_views(methods[-1])]
    return {name: why for names, why in reversed(rules) for name in names}


def warn_of_idle(idle: Mapping[str, str], chosen: Mapping[str, Any], reporter: Reporter) -> None:
    """A value that turns something off promises nothing, so it passes."""
    by_cause: dict[str, list[str]] = {}
    for name, value in chosen.items():
        if value and name in idle and (name, value) != ("method", AudoFormerMethod.name):
            by_cause.setdefault(idle[name], []).append(flag(name))
    for why, flags in by_cause.items():
        reporter.warn(f"{', '.join(flags)} {'has' if len(flags) == 1 else 'have'} no effect {why}.")


def _of_the_stage(methods: Sequence[Method]) -> Rules:
    method, settings = methods[-1], methods[-1].settings
    if type(method) is SourceTraining:
        yield ["method"], "on the source stage, which only gsfda changes"
    if not isinstance(method, Adaptation):
        return
    if not method.epochs:
        why = "with --epochs 0, which fits only the head"
        yield (*_OF_THE_BACKBONES_STEP, *_OF_ADAPTATIONS_STEP), why
        if len(methods) == 1:
            yield _OF_ANY_STEP, why
            if settings.cache_dir is None and method.adm_use == "never":
                yield ("train_blocks", "cached_views"), why
    if len(methods) == 1:
        yield ["distil_epochs"], "here, where no ADM has to be distilled"
    if method.adm_use == "never":
        yield ["attention_decay"], "here, where no ADM runs"
    if method.epochs == 1:
        yield ["live_banks"], "with --epochs 1, which never relabels"
    if isinstance(method, AudoFormerMethod):
        by_centroids = settings.pseudo_labels == "centroids"
        if not settings.beta:
            yield ["easy_samples", *["centroid_momentum"] * (not by_centroids)], "while --beta is 0"
        if method.epochs + (by_centroids and settings.refit) < 2:
            yield ["centroid_momentum"], "with --epochs 1, which finds the centroids once"


def _of_the_views(method: Method) -> Rules:
    settings, backbone = method.settings, method.model.backbone
    backbone.train_last(settings.train_blocks)
    if settings.train_blocks == 0:
        yield ["grad_checkpoint"], "with --train-blocks 0"
    if method.needs_pixels:
        yield ["cached_views"], f"on --method {settings.method}, which makes views of its own"
    elif not backbone.frozen_blocks:
        yield ["cached_views"], "while no block is frozen: give --train-blocks"
    elif backbone.state_shape is None:
        yield ["cached_views"], "on this model, whose frozen blocks cannot be run apart"
    elif settings.cached_views:
        if settings.cached_views > (views := max(method.epochs, 1)):
            yield ["cached_views"], f"above {views}, since an epoch uses one view"
        if min(settings.cached_views, views) == 1:
            yield ["flip"], "on one cached view, which is the centre crop: give --cached-views 0"
        return
    if settings.loader not in ("auto", "memory"):
        yield ["cache_gib"], f"with --loader {settings.loader} and no cached views"
