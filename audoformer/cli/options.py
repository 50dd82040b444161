"""Turns settings into flags."""

import inspect
from collections.abc import Callable, Mapping
from typing import Annotated, Any, TypeVar

import typer

from audoformer.settings import SETTINGS, Job, described, flag, names_for, value_type

Command = TypeVar("Command", bound=Callable[..., None])


def with_settings(*jobs: Job, defaults: Mapping[str, Any] | None = None) -> Callable[[Command], Command]:
    """Give a command's `**settings` a flag for each setting of these jobs. One left out arrives as None.

    `defaults` replaces the default that the help shows.
    """

    def decorate(command: Command) -> Command:
        own = [p for p in inspect.signature(command).parameters.values() if p.kind is not p.VAR_KEYWORD]
        parameters = own + [_parameter(name, jobs, defaults or {}) for name in names_for(*jobs)]
        command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        return command

    return decorate


def _parameter(name: str, jobs: tuple[Job, ...], defaults: Mapping[str, Any]) -> inspect.Parameter:
    setting, kind = SETTINGS[name], value_type(name)
    rules = setting.metadata
    flags = [f"{flag(name)}/{flag('no_' + name)}" if kind is bool else flag(name)]
    if name == "source_epochs" and jobs == ("source",):
        flags.insert(0, "--epochs")
    default = defaults.get(name, rules.get("unset", setting.default))
    option = typer.Option(
        *flags,
        help=described(name),
        show_default=("on" if default else "off") if isinstance(default, bool) else str(default),
        metavar={int: "N", float: "X", str: "NAME"}.get(kind),
        rich_help_panel=rules["group"],
    )
    annotation: Any = Annotated[kind | None, option]
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)
