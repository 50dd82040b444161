"""The options that several commands share, and a flag for each setting."""

import inspect
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, TypeVar

import typer

from audoformer.cli.help_page import MAIN_SECTION
from audoformer.settings import INHERITED, SETTINGS, Job, flag, names_for, value_type

Function = TypeVar("Function", bound=Callable[..., None])

NUMBER_METAVARS: dict[type, str] = {int: "N", float: "X"}


def path_option(metavar: str, text: str) -> Any:
    return typer.Option(metavar=metavar, help=text, show_default=False, readable=False)


def data_option(text: str) -> Any:
    # Named, since typer 0.27.2 would otherwise spell the flag as its metavar: --DATA.
    return typer.Option("--data", metavar="DATA", help=text, show_default=False, readable=False)


# Annotations for a command's parameters. Each gives the type of the value and the option's help.
LabelledDataOption = Annotated[
    Path,
    path_option("DATA", "Labelled images: class folders, a list, a CSV or an archive (zip, tar, Parquet)."),
]
ImagesOption = Annotated[
    Path,
    path_option(
        "DATA", "Images: a folder, a list, a CSV or an archive (zip, tar, Parquet). Labels are not needed."
    ),
]
RepeatedLabelledDataOption = Annotated[
    list[Path],
    data_option(
        "Labelled images: class folders, a list, a CSV or an archive (zip, tar, Parquet). May be repeated."
    ),
]
RepeatedImagesOption = Annotated[
    list[Path],
    data_option(
        "Images: a folder, a list, a CSV or an archive (zip, tar, Parquet). "
        "Labels are not needed. May be repeated."
    ),
]
ModelOption = Annotated[
    str,
    typer.Option(
        "--model",
        metavar="MODEL",
        help="A run folder; a Hugging Face or timm classifier, by name or folder; a state dict; "
        "or, with --classes, CLIP or SigLIP.",
        show_default=False,
    ),
]
OutOption = Annotated[Path, path_option("RUN", "The folder to write.")]
ConfigOption = Annotated[Path | None, path_option("FILE", "A YAML file of settings. Flags win over it.")]
OverwriteOption = Annotated[bool, typer.Option("--overwrite", help="Replace a run that --out already holds.")]
ReplaceEditedOption = Annotated[
    bool, typer.Option("--overwrite", help="If you have edited an earlier --out, set it aside.")
]
ResumeOption = Annotated[
    bool, typer.Option("--resume", help="Go on from the last checkpoint in --out, if there is one.")
]

MODELS_DEFAULTS = dict.fromkeys(INHERITED, "the model's") | {"attention_decay": "the model's, or else 0.99"}
"""What the help shows as the default of each setting that is taken from --model."""
USUAL_SETTINGS = ("epochs", "guide", "labels", "classes", "unknown", "train_blocks", "device")
"""The settings of an adaptation that most people need."""


def with_settings(
    *jobs: Job,
    first: Sequence[str] = (),
    defaults: Mapping[str, Any] | None = None,
    without: Collection[str] = (),
) -> Callable[[Function], Function]:
    """A decorator that adds a flag to a command for each setting of these jobs.

    The command gets the values in its `**settings`, with None for a flag that was left out.

    Args:
        first: the settings that the help lists at the top, with the command's own options.
        defaults: what the help shows in place of these settings' usual defaults. It changes no value.
        without: the settings that get no flag.
    """

    def decorate(command: Function) -> Function:
        names = [name for name in dict.fromkeys([*first, *names_for(*jobs)]) if name not in without]
        add_flags(command, [_setting_flag(name, jobs, defaults or {}, name in first) for name in names])
        return command

    return decorate


def add_flags(command: Callable[..., None], flags: Sequence[inspect.Parameter]) -> None:
    """Put `flags` in place of the command's `**` parameter in its signature, which is what Typer reads."""
    parameters = [
        parameter
        for parameter in inspect.signature(command).parameters.values()
        if parameter.kind is not parameter.VAR_KEYWORD
    ]
    parameters += flags
    command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}


def optional_flag(
    name: str,
    parsed_as: Any,
    *,
    text: str,
    shown_default: object,
    metavar: str | None,
    section: str,
    aliases: Sequence[str] = (),
) -> inspect.Parameter:
    """A parameter for `add_flags`. Its value is None unless the flag is given.

    Its real default is applied later, so `shown_default` is written into the help's text.
    """
    spelling = f"{flag(name)}/{flag('no_' + name)}" if parsed_as is bool else flag(name)
    if isinstance(shown_default, bool):
        shown_default = "on" if shown_default else "off"
    option = typer.Option(
        *aliases,
        spelling,
        help=f"{text}  [default: {shown_default}]".lstrip(),
        show_default=False,
        metavar=metavar,
        rich_help_panel=section,
    )
    annotation: Any = Annotated[parsed_as | None, option]
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)


def _setting_flag(
    name: str, jobs: tuple[Job, ...], defaults: Mapping[str, Any], is_first: bool
) -> inspect.Parameter:
    setting = SETTINGS[name]
    usual_default = setting.metadata.get("unset", setting.default)
    is_epochs_of_source_command = name == "source_epochs" and jobs == ("source",)
    return optional_flag(
        name,
        _parsed_type(name),
        text=setting.metadata["help"],
        shown_default=defaults.get(name, usual_default),
        metavar=_metavar(name),
        section=MAIN_SECTION if is_first else _section(name, jobs),
        aliases=["--epochs"] if is_epochs_of_source_command else [],
    )


def _parsed_type(name: str) -> Any:
    """The type that Typer converts a flag's text to. The settings convert and check it further."""
    if name == "labels":
        return list[str]  # the flag may be repeated
    if name == "train_blocks":
        return str  # a number, or `all`
    return value_type(name)


def _metavar(name: str) -> str:
    """What stands for the flag's value in the help."""
    rules = SETTINGS[name].metadata
    if "choices" in rules:
        return "|".join(rules["choices"])
    if "metavar" in rules:
        return str(rules["metavar"])
    return NUMBER_METAVARS.get(value_type(name), "NAME")


def _section(name: str, jobs: tuple[Job, ...]) -> str:
    """The help's section for a setting. A command that trains nothing has no section "Training"."""
    group = str(SETTINGS[name].metadata["group"])
    if group == "Training" and ("predict" in jobs or "monitor" in jobs):
        return "Reading the images"
    return group
