"""The settings that a stage takes but, with this model and these other settings, has no use for."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from audoformer.models.network import AudoFormer
from audoformer.reporting import Reporter
from audoformer.settings import Settings, flag
from audoformer.training.methods.audoformer import AudoFormerMethod
from audoformer.training.methods.base import Adaptation
from audoformer.training.methods.source import SourceTraining
from audoformer.training.plan import Plan

_OF_THE_STEPS = (
    *(
        "lr",
        "backbone_lr_scale",
        "momentum",
        "weight_decay",
        "flip",
        "compile",
        "grad_checkpoint",
        "tensorboard",
    ),
    *("alpha", "beta", "easy_samples", "adm_loss", "live_banks", "centroid_momentum", "distil_epochs"),
    "attention_decay",
)

Rules = Iterator[tuple[Sequence[str], str]]
"""Settings, and the words that end "... has no effect"."""


def idle_settings(model: AudoFormer, settings: Settings, plans: Sequence[Plan]) -> dict[str, str]:
    """Why each is idle in a stage of these phases. Of several causes, the first is the one to mend."""
    rules = [*_of_the_stage(settings, plans), *_of_the_views(model, settings, plans)]
    return {name: why for names, why in reversed(rules) for name in names}


def warn_of_idle(idle: Mapping[str, str], chosen: Mapping[str, Any], reporter: Reporter) -> None:
    """A value that turns something off promises nothing, so it passes."""
    by_cause: dict[str, list[str]] = {}
    for name, value in chosen.items():
        if value and name in idle and (name, value) != ("method", AudoFormerMethod.name):
            by_cause.setdefault(idle[name], []).append(flag(name))
    for why, flags in by_cause.items():
        reporter.warn(f"{', '.join(flags)} {'has' if len(flags) == 1 else 'have'} no effect {why}.")


def _of_the_stage(settings: Settings, plans: Sequence[Plan]) -> Rules:
    if not plans:
        yield (*_OF_THE_STEPS, "train_blocks", "cached_views"), "with --epochs 0, which fits only the head"
        return
    method = plans[-1].method
    if type(method) is SourceTraining:
        yield ["method"], "on the source stage, which only gsfda changes"
    if not isinstance(method, Adaptation):
        return
    if len(plans) == 1:
        yield ["distil_epochs"], "here, where no ADM has to be distilled"
    if plans[-1].adm_use == "never":
        yield ["attention_decay"], "here, where no ADM runs"
    if settings.epochs == 1:
        yield ["live_banks"], "with --epochs 1, which never relabels"
    if method.needs_pixels:
        yield ["live_banks"], f"on --method {settings.method}, which relabels from a pass of its own"
    if isinstance(method, AudoFormerMethod):
        if not settings.beta:
            by_graph = ["centroid_momentum", "live_banks"] * (settings.pseudo_labels == "graph")
            yield ["easy_samples", *by_graph], "while --beta is 0"
        if settings.epochs == 1:
            yield ["centroid_momentum"], "with --epochs 1, which finds the centroids once"


def _of_the_views(model: AudoFormer, settings: Settings, plans: Sequence[Plan]) -> Rules:
    backbone, epochs = model.backbone, plans[-1].epochs if plans else 0
    backbone.train_last(settings.train_blocks)
    if settings.train_blocks == 0:
        yield ["grad_checkpoint"], "with --train-blocks 0"
    if plans and plans[-1].method.needs_pixels:
        yield ["cached_views"], f"on --method {settings.method}, which makes views of its own"
    elif not backbone.frozen_blocks:
        yield ["cached_views"], "while no block is frozen: give --train-blocks"
    elif backbone.state_shape is None:
        yield ["cached_views"], "on this model, whose frozen blocks cannot be run apart"
    elif settings.cached_views:
        if settings.cached_views > (views := max(epochs, 1)):
            yield ["cached_views"], f"above {views}, since an epoch uses one view"
        if min(settings.cached_views, views) == 1:
            yield ["flip"], "on one cached view, which is the centre crop: give --cached-views 0"
        return
    if settings.loader not in ("auto", "memory"):
        yield ["cache_gib"], f"with --loader {settings.loader} and no cached views"
