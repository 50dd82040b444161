"""Which settings a method or a run has no use for. `settings.effects.check_effects` applies these rules."""

from collections.abc import Collection, Iterator, Mapping
from typing import Any

from audoformer.jobs.choosing import METHOD_SETTINGS, adaptation, settings_read_by
from audoformer.jobs.fine_tuning import adm_use_in_training, needs_new_adm
from audoformer.models.network import AudoFormer
from audoformer.settings import SETTINGS, Settings, given, resolve
from audoformer.settings.effects import NoEffect, check_effects, names_in
from audoformer.training.methods.gsfda import Gsfda

_ONLY_FOR_TRAINING = (
    "lr",
    "backbone_lr_scale",
    "momentum",
    "weight_decay",
    "flip",
    "compile",
    "grad_checkpoint",
    "tensorboard",
    "alpha",
    "beta",
    "easy_samples",
    "adm_loss",
    "live_banks",
    "centroid_momentum",
    "distil_epochs",
    "attention_decay",
    "train_blocks",
    "cached_views",
)
_FOR_SELF_TRAINING_TOO = {
    "momentum",
    "weight_decay",
    "flip",
    "compile",
    "grad_checkpoint",
    "tensorboard",
    "train_blocks",
}


def unused_by_the_method(settings: Settings, names: Collection[str]) -> Iterator[NoEffect]:
    """Those of `names` that only other methods read. They are known before any model is opened."""
    of_some_method = {name for name in names if name in METHOD_SETTINGS or name not in SETTINGS}
    others = of_some_method - settings_read_by(adaptation(settings.method))
    yield NoEffect(others, f"on --method {settings.method}", is_refused=True)
    if settings.pseudo_labels != "centroids" and "temperature" not in settings.own:
        yield NoEffect(["temperature"], "without --pseudo-labels centroids", is_refused=True)


def refuse_unused(chosen: Mapping[str, Any], keywords: Mapping[str, Any]) -> None:
    """Refuse the `keywords` that the chosen method ignores. A config file may serve several methods."""
    values = given(keywords)
    check_effects(values, unused_by_the_method(resolve(chosen), values))


def without_unused(chosen: Mapping[str, Any]) -> dict[str, Any]:
    """`chosen`, less the settings that its method would refuse."""
    unused = names_in(unused_by_the_method(resolve(chosen), chosen))
    return {name: value for name, value in chosen.items() if name not in unused}


def unused_in_the_source_stage(model: AudoFormer, settings: Settings) -> Iterator[NoEffect]:
    if settings.method not in (Settings.method, Gsfda.name):
        yield NoEffect(["method"], "on the source stage, which only gsfda changes")
    yield from _unused_with_these_blocks(model, settings, settings.source_epochs, needs_pixels=False)


def unused_in_adaptation(model: AudoFormer, settings: Settings) -> Iterator[NoEffect]:
    method = adaptation(settings.method)
    if not settings.epochs:
        if settings.is_automatic:
            yield NoEffect(set(_ONLY_FOR_TRAINING) - _FOR_SELF_TRAINING_TOO, "without --epochs")
        else:
            yield NoEffect(_ONLY_FOR_TRAINING, "with --epochs 0, which fits only the head")
    if not needs_new_adm(model, settings):
        yield NoEffect(["distil_epochs"], "here, where no ADM has to be distilled")
    if adm_use_in_training(model, settings) == "never":
        yield NoEffect(["attention_decay"], "here, where no ADM runs")
    if settings.epochs == 1:
        yield NoEffect(["live_banks"], "with --epochs 1, which never relabels")
    if method.needs_pixels:
        yield NoEffect(
            ["live_banks"], f"on --method {settings.method}, which relabels from a pass of its own"
        )
    if settings.method == Settings.method:
        if not settings.beta:
            only_for_the_mmd = ["easy_samples"]
            if settings.pseudo_labels == "graph":
                only_for_the_mmd += ["centroid_momentum", "live_banks"]
            yield NoEffect(only_for_the_mmd, "while --beta is 0")
        if settings.epochs == 1:
            yield NoEffect(["centroid_momentum"], "with --epochs 1, which finds the centroids once")
    yield from _unused_with_these_blocks(model, settings, settings.epochs, method.needs_pixels)


def _unused_with_these_blocks(
    model: AudoFormer, settings: Settings, epochs: int, needs_pixels: bool
) -> Iterator[NoEffect]:
    """The settings that depend on which blocks are frozen, and on whether their output is cached."""
    backbone = model.backbone
    backbone.train_last(settings.train_blocks)
    if settings.train_blocks == 0:
        yield NoEffect(["grad_checkpoint"], "with --train-blocks 0")
    if needs_pixels:
        yield NoEffect(["cached_views"], f"on --method {settings.method}, which makes views of its own")
    elif not backbone.frozen_blocks:
        yield NoEffect(["cached_views"], "while no block is frozen: give --train-blocks")
    elif backbone.state_shape is None:
        yield NoEffect(["cached_views"], "on this model, whose frozen blocks cannot be run apart")
    elif settings.cached_views:
        most_views = max(epochs, 1)
        if settings.cached_views > most_views:
            yield NoEffect(["cached_views"], f"above {most_views}, since an epoch uses one view")
        if min(settings.cached_views, most_views) == 1:
            yield NoEffect(["flip"], "on one cached view, which is the centre crop: give --cached-views 0")
        return
    if settings.loader not in ("auto", "memory"):
        yield NoEffect(["cache_gib"], f"with --loader {settings.loader} and no cached views")
