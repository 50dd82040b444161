"""Which value a setting takes: the user's, the model's or the preset's."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from audoformer.errors import InputError
from audoformer.settings.config_file import read_config
from audoformer.settings.definitions import SETTINGS, Job, Settings, checked, flag, names_for
from audoformer.settings.effects import NoEffect, check_effects

USUAL_RATE = 1e-2
"""SGD's, where `lr` is left out."""
PRESETS: dict[str, dict[str, Any]] = {
    "default": {},
    "paper": {
        "epochs": 100,
        "lr": USUAL_RATE,
        "source_epochs": 100,
        "attention_decay": 0.01,
        "source_refit": False,
        "class_shares": "equal",
        "pseudo_labels": "centroids",
        "refit": False,
        "adm_loss": True,
        "beta": 0.1,
        "centroid_momentum": 0.99,
        "cached_views": 0,
        "live_banks": False,
        "checks_flip": False,
    },
}
# What `adapt` takes from its model unless told otherwise.
INHERITED = ("backbone", "image_size", "train_blocks", "flip")
# These change how a run goes, and not what it computes.
_INCIDENTAL = {
    "label_column",
    "device",
    "compile",
    "loader",
    "knn",
    "cache_gib",
    "cache_dir",
    "grad_checkpoint",
    "tensorboard",
}
DEMO: dict[str, Any] = {
    "backbone": "facebook/dinov2-small",
    "image_size": 56,
    "flip": False,
    "source_epochs": 4,
}
_REFERENCE: dict[str, Any] = {
    "precision": "fp32",
    "compile": False,
    "loader": "torch",
    "knn": "auto",
    "cached_views": 0,
    "live_banks": False,
    "cache_dir": None,
}
_AS_PLAIN = {"knn": "torch", "cache_dir": "off"}
"""Values that ask for no more than --reference gives."""
_EPOCHS_IF_ASKED, _EPOCHS_WITH_A_GUIDE = 2, 4
_OF_THE_STEPS = ("alpha", "beta", "lr", "backbone_lr_scale")
_OTHER_METHODS = ("method", "refit", "pseudo_labels", "adm_loss")


def deciding(settings: Settings, job: Job) -> dict[str, Any]:
    """The settings that this job's result depends on."""
    own = {f"setting_{name}": value for name, value in settings.own.items() if name not in SETTINGS}
    values = {name: getattr(settings, name) for name in names_for(job) if name not in _INCIDENTAL}
    if "method" in values:
        values["method"] = str(settings.method)
    return values | own if job == "adapt" else values


def reads_adm(settings: Settings) -> bool:
    """Whether the default method's labels or loss need an ADM."""
    return settings.adm_loss or settings.pseudo_labels == "centroids"


def is_guarded(settings: Settings) -> bool:
    """Whether an adaptation checks its own result, and hands back no model that it finds worse."""
    default = settings.method == Settings.method and settings.pseudo_labels == "graph" and settings.refit
    return default and (settings.lr is None or not settings.epochs)


def given(keywords: Mapping[str, Any]) -> dict[str, Any]:
    """None stands for a setting that was left out."""
    return {name: value for name, value in keywords.items() if value is not None}


def choose(
    settings: Mapping[str, Any], config: str | Path | None, *jobs: Job, own: Mapping[str, Any] | None = None
) -> dict[str, Any]:
    """What the user asked for: keywords over the config file.

    A keyword that none of the jobs reads is an error. A file may serve several commands, so its other
    keys are checked and dropped. `own` has the defaults of the settings that methods declare.
    """
    used = names_for(*jobs) + (list(own) if own and "adapt" in jobs else [])
    check = partial(checked, own=own)
    keywords = {name: check(name, value) for name, value in given(settings).items()}
    from_file = read_config(Path(config).expanduser(), check) if config is not None else {}
    if jobs == ("source",):
        if "epochs" in keywords and "source_epochs" in keywords:
            raise InputError("`epochs` means `source_epochs` here: give only one of them.")
        if "epochs" in keywords or "source_epochs" in keywords:
            from_file.pop("epochs", None)  # a keyword wins, and the file's may be an adaptation's 0
        for layer in (keywords, from_file):
            if "epochs" in layer:
                epochs = layer.pop("epochs")
                layer["source_epochs"] = checked("source_epochs", layer.get("source_epochs", epochs))
    check_effects(keywords, [NoEffect(keywords.keys() - used, "on this command", is_refused=True)])
    return {name: value for name, value in (from_file | keywords).items() if name in used}


def _asks_for_training(values: Mapping[str, Any]) -> bool:
    """Whether a setting makes sense only with training: another method, a rate or the weight of a loss."""
    if any(values.get(name) is not None for name in _OF_THE_STEPS):
        return True
    return any(name in values and values[name] != SETTINGS[name].default for name in _OTHER_METHODS)


def resolve(chosen: Mapping[str, Any], inherited: Mapping[str, Any] | None = None) -> Settings:
    """Lay the user's choices over what a model hands down, and that over the preset."""
    own = getattr(chosen.get("method"), "own_settings", {})  # see `jobs.choosing.FoundMethod`
    values = {**PRESETS[chosen.get("preset", "default")], **own, **(inherited or {}), **chosen}
    is_automatic = "epochs" not in values and not _asks_for_training(values)
    if not is_automatic:
        values.setdefault("epochs", _EPOCHS_IF_ASKED)
    elif values.get("guide"):
        values["epochs"] = _EPOCHS_WITH_A_GUIDE
    if chosen.get("reference"):
        for name, plain in _REFERENCE.items():
            if chosen.get(name, plain) not in (plain, "auto", _AS_PLAIN.get(name, plain)):
                raise InputError(f"--reference runs plain PyTorch, so it cannot go with {flag(name)}.")
        values |= _REFERENCE
    settings = Settings(
        **{name: value for name, value in values.items() if name in SETTINGS},
        own={name: values[name] for name in own},
        is_automatic=is_automatic,
        trains_on_a_sample=values.get("trains_on_a_sample", is_automatic),
        checks_flip=values.get("checks_flip", "flip" not in chosen),
    )
    may_change_features = is_automatic or (settings.epochs > 0 and settings.train_blocks is None)
    return replace(settings, repairs=values.get("repairs", is_guarded(settings) and may_change_features))
