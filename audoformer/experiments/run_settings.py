"""An experiment has one set of settings for all its runs. Here each run gets those that apply to it."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from audoformer.data.image_set import locations_in
from audoformer.errors import InputError, naming
from audoformer.jobs.choosing import choose
from audoformer.jobs.given_evidence import require_usable_evidence
from audoformer.jobs.unused_settings import without_unused
from audoformer.models.libraries.guides import reads_text
from audoformer.runs.storage import holds_our_model
from audoformer.settings import SETTINGS, Job, names_for, resolve
from audoformer.training.methods.gsfda import Gsfda


def choose_settings(
    settings: Mapping[str, Any], config: str | Path | None, *jobs: Job, methods: Iterable[object] = ()
) -> dict[str, Any]:
    """The user's settings, checked. Those that the `methods` declare count too.

    `labels` may be several locations, and then stays a list.
    """
    locations = [str(location) for location in locations_in(settings.get("labels"))]
    if len(locations) < 2:
        return choose(settings, config, *jobs, among=methods)
    chosen = choose({**settings, "labels": locations[0]}, config, *jobs, among=methods)
    return chosen | {"labels": locations}


def for_source(chosen: Mapping[str, Any]) -> dict[str, Any]:
    """The keywords for `train_source`."""
    settings = _as_keywords(chosen, names_for("source"))
    if resolve(settings).method != Gsfda.name:
        settings.pop("method", None)  # only G-SFDA changes this stage, so the other methods share one model
    return settings


def for_adaptation(chosen: Mapping[str, Any], model: Path | None = None) -> dict[str, Any]:
    """The keywords for `adapt`. A `model` of None is one that the experiment has yet to train."""
    declared_by_methods = chosen.keys() - SETTINGS.keys()
    settings = without_unused(_as_keywords(chosen, [*names_for("adapt"), *declared_by_methods]))
    return _without_unused_prompt(settings, model)


def for_evaluation(chosen: Mapping[str, Any], model: Path) -> dict[str, Any]:
    """The keywords for `evaluate`."""
    return _without_unused_prompt(_as_keywords(chosen, names_for("predict")), model)


def check_adaptations(runs: Iterable[Mapping[str, Any]], model: Path | None = None) -> None:
    """Refuse now the settings that `adapt` would refuse only after other runs had taken their time."""
    has_prompt = False
    uses_prompt = False
    for chosen in runs:
        keywords = for_adaptation(chosen, model)
        settings = resolve(choose_settings(keywords, None, "adapt"))
        with naming(f"With the method {settings.method}"):
            require_usable_evidence(settings)
        has_prompt |= bool(chosen.get("prompt"))
        uses_prompt |= bool(keywords.get("prompt"))
    if has_prompt and not uses_prompt:
        raise InputError("--prompt has no effect: no run has a --guide, or a vision-language --model.")


def _as_keywords(chosen: Mapping[str, Any], names: list[str]) -> dict[str, Any]:
    """The chosen settings that have these names, in the form that a job's keywords take."""
    keywords = {name: value for name, value in chosen.items() if name in names}
    # Among chosen settings, None means all the blocks. As a keyword, it would leave the setting out.
    if "train_blocks" in keywords and keywords["train_blocks"] is None:
        keywords["train_blocks"] = "all"
    return keywords


def _without_unused_prompt(settings: dict[str, Any], model: Path | None) -> dict[str, Any]:
    """Drop the prompt of a run that has no guide, unless the model itself reads it."""
    if not settings.get("prompt") or settings.get("guide"):
        return settings
    if model is not None and not holds_our_model(model) and reads_text(str(model)):
        return settings
    return {name: value for name, value in settings.items() if name != "prompt"}
