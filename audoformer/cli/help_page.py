"""`--help` in sections, as plain text. Typer's own tables give half a terminal to flags and types."""

from typing import Any

from typer.core import TyperCommand, TyperGroup

MAIN_SECTION = "Options"
"""The section of a command's own options and its most needed settings."""


class _HelpInSections:
    """A mixin that replaces Typer's help page. Each `rich_help_panel` becomes a section."""

    def format_help(self: Any, ctx: Any, formatter: Any) -> None:
        self.format_usage(ctx, formatter)
        self.format_help_text(ctx, formatter)
        sections: dict[str, list[tuple[str, str]]] = {"Arguments": [], MAIN_SECTION: []}
        for parameter in self.get_params(ctx):
            flags, text = parameter.get_help_record(ctx)
            if parameter.param_type_name == "argument":
                sections["Arguments"].append((parameter.metavar, text))
            else:
                sections.setdefault(parameter.rich_help_panel or MAIN_SECTION, []).append((flags, text))
        for name, command in getattr(self, "commands", {}).items():
            sections.setdefault(command.rich_help_panel or "Commands", []).append((name, command.help))
        for title, rows in sections.items():
            if rows:
                with formatter.section(title):
                    formatter.write_dl(rows, col_max=22)
        self.format_epilog(ctx, formatter)


class Command(_HelpInSections, TyperCommand):
    pass


class Group(_HelpInSections, TyperGroup):
    pass
