"""Flags for the settings that a method declares, which are known only once the command line names it."""

import argparse
import functools
import inspect
from typing import Annotated, Any

import typer

from audoformer.cli.options import with_default
from audoformer.settings import flag

_ADAPTING = ("demo", "run", "adapt", "sweep", "reproduce")


def with_own_flags(app: typer.Typer, arguments: list[str]) -> typer.Typer:
    """`app`, or a copy of the one command that `arguments` call, with those flags added."""
    if not (arguments and arguments[0] in _ADAPTING and (own := _own_settings(arguments[1:]))):
        return app
    apps = [app, *(group.typer_instance for group in app.registered_groups if group.typer_instance)]
    commands = [info for each in apps for info in each.registered_commands]
    info, original = next(
        (c, c.callback) for c in commands if c.callback and c.callback.__name__ == arguments[0]
    )

    @functools.wraps(original)
    def command(**values: Any) -> None:
        original(**values)

    parameters = [*inspect.signature(original).parameters.values(), *map(_parameter, own, own.values())]
    command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    extended = typer.Typer(
        add_completion=False, pretty_exceptions_enable=False, context_settings=app.info.context_settings
    )
    extended.callback()(lambda: None)  # or typer would take its one command for the program
    extended.command(cls=info.cls, epilog=info.epilog)(command)
    return extended


def _own_settings(arguments: list[str]) -> dict[str, Any]:
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    for name in ("--method", "--methods", "--config"):
        parser.add_argument(name, nargs="?")
    parser.add_argument("--vary", nargs="?", action="append", default=[])
    named = parser.parse_known_args(arguments)[0]
    axes = [axis.partition("=") for axis in named.vary if axis]
    lists = [named.methods or "", *(values for name, _, values in axes if name.strip(" -") == "method")]
    among = [method.strip() for text in lists for method in text.split(",") if method.strip()]
    if not (named.method or named.config or among):
        return {}
    from audoformer.jobs.choosing import own_settings_of  # which imports torch, as a plain --help must not

    return own_settings_of(named.method, named.config, among)


def _parameter(name: str, default: Any) -> inspect.Parameter:
    kind = type(default)
    option = typer.Option(
        f"{flag(name)}/{flag('no_' + name)}" if kind is bool else flag(name),
        help=with_default("", default),
        show_default=False,
        metavar={int: "N", float: "X", str: "TEXT"}.get(kind),
        rich_help_panel="Methods' own settings",
    )
    annotation: Any = Annotated[kind | None, option]
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)
