"""Help pages without Python's notation. typer would show `<list[str]>`, `[[FILE]...]...` and `0<=x<=65535`."""

from typing import Any

from typer.core import TyperCommand


class PlainHelpCommand(TyperCommand):
    """Shows each argument as its metavar is written. A number out of range gets an error that names the limit."""

    def collect_usage_pieces(self, ctx: Any) -> list[str]:
        return ["[OPTIONS]", *(str(argument.metavar) for argument in self._parameters(ctx, "argument"))]

    def format_options(self, ctx: Any, formatter: Any) -> None:
        sections = {
            "Arguments": [(argument.metavar, argument.help) for argument in self._parameters(ctx, "argument")],
            "Options": [
                (option.get_help_record(ctx)[0], _help_of(option)) for option in self._parameters(ctx, "option")
            ],
        }
        for title, rows in sections.items():
            if rows:
                with formatter.section(title):
                    formatter.write_dl(rows)

    def _parameters(self, ctx: Any, kind: str) -> list[Any]:
        return [parameter for parameter in self.get_params(ctx) if parameter.param_type_name == kind]


def _help_of(option: Any) -> str:
    if option.required:
        return f"{option.help} Required."
    if option.is_flag or option.default is None or not option.show_default:
        return str(option.help)
    return f"{option.help} Default: {option.default}."
