"""Flags for the settings that a method declares. They are known only once the command line names it."""

import argparse
import functools
import inspect
from typing import Any

import typer
from typer.models import CommandInfo

from audoformer.cli.options import NUMBER_METAVARS, add_flags, optional_flag

_COMMANDS_WITH_METHODS = ("demo", "run", "adapt", "sweep", "reproduce")


def with_method_flags(app: typer.Typer, arguments: list[str]) -> typer.Typer:
    """The program that parses these `arguments`.

    If they name a method, it holds only a copy of their command, with the methods' flags added. Otherwise it
    is `app`, which is never changed.
    """
    if not arguments or arguments[0] not in _COMMANDS_WITH_METHODS:
        return app
    defaults = _method_settings(arguments[1:])
    if not defaults:
        return app

    info = _find_command(app, arguments[0])
    original = info.callback
    assert original is not None

    @functools.wraps(original)
    def command(**values: Any) -> None:
        original(**values)

    add_flags(command, [_flag(name, default) for name, default in defaults.items()])
    program = typer.Typer(
        add_completion=False, pretty_exceptions_enable=False, context_settings=app.info.context_settings
    )
    program.callback()(lambda: None)  # without a callback, Typer would not expect its one command's name
    program.command(cls=info.cls, epilog=info.epilog)(command)
    return program


def _find_command(app: typer.Typer, name: str) -> CommandInfo:
    commands = list(app.registered_commands)
    for group in app.registered_groups:
        if group.typer_instance:
            commands += group.typer_instance.registered_commands
    return next(info for info in commands if info.callback and info.callback.__name__ == name)


def _method_settings(arguments: list[str]) -> dict[str, Any]:
    """The methods' own settings with their defaults. It is empty if no flag or config file names a method."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    for name in ("--method", "--methods", "--config"):
        parser.add_argument(name, nargs="?")
    parser.add_argument("--vary", nargs="?", action="append", default=[])
    flags, _ = parser.parse_known_args(arguments)

    # An experiment compares several methods: those of `--methods A,B` or of `--vary method=A,B`.
    listed = (flags.methods or "").split(",")
    for axis in flags.vary:
        name, _, values = (axis or "").partition("=")
        if name.strip(" -") == "method":
            listed += values.split(",")
    compared = [method.strip() for method in listed if method.strip()]
    if not (flags.method or flags.config or compared):
        return {}

    from audoformer.jobs.choosing import own_settings_of  # it imports torch, which --help does without

    return own_settings_of(flags.method, flags.config, compared)


def _flag(name: str, default: Any) -> inspect.Parameter:
    kind = type(default)
    metavar = "TEXT" if kind is str else NUMBER_METAVARS.get(kind)
    return optional_flag(
        name, kind, text="", shown_default=default, metavar=metavar, section="Methods' own settings"
    )
