"""Turn declared settings into a command's options."""

import functools
import os
from collections.abc import Callable
from typing import Any

import click

from common.config import values
from common.config.settings import OPTIONS, flag_of, resolve_settings

Command = Callable[..., Any]

_METAVARS: dict[Callable[[str], Any], str] = {
    values.path: "PATH",
    values.port: "PORT",
    values.seconds: "SECONDS",
    values.boolean: "[BOOL]",
}

output_option = click.option(
    "-o",
    "--output",
    type=click.Choice(["table", "json"]),
    default="table",
    help="How to print the result.",
)


def with_settings(*names: str) -> Callable[[Command], Command]:
    """Give a command these settings' flags, or all, and pass it `settings`."""
    names = names or tuple(OPTIONS)

    def decorate(command: Command) -> Command:
        @functools.wraps(command)
        def resolved(**arguments: Any) -> Any:
            flags = {name: arguments.pop(name) for name in names}
            return command(settings=resolve_settings(flags, os.environ), **arguments)

        decorated: Command = resolved
        for name in reversed(names):
            option = OPTIONS[name]
            bare: dict[str, Any] = {"is_flag": False, "flag_value": "true"}
            decorated = click.option(
                flag_of(name),
                default=None,
                metavar=_METAVARS.get(option.parse, "TEXT"),
                help=f"{option.help} [{option.variable}; default: {option.shown_default}]",
                **(bare if option.parse is values.boolean else {}),
            )(decorated)
        return decorated

    return decorate
