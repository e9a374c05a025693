"""What several commands share: options, the check for an extra, and JSON output."""

import json
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import click

from phoneprune_runtime.errors import InputError

_Command = TypeVar("_Command", bound=Callable[..., Any])

json_option = click.option("--json", "as_json", is_flag=True, help="Print the report as JSON.")
threads_option = click.option(
    "--threads", type=int, help="Number of threads.  [default: the physical cores, at most 4]"
)
full_window_option = click.option(
    "--full-window",
    is_flag=True,
    help="Encode all 30 s of each window, without padding compression.",
)


def make_languages_option(help_text: str) -> Callable[[_Command], _Command]:
    return click.option(
        "--language", "languages", multiple=True, help=f"{help_text} May be repeated."
    )


def combine_options(*options: Callable[[Any], Any]) -> Callable[[_Command], _Command]:
    """Return a decorator that adds `options`, which the help lists in this order."""

    def add_options(command: _Command) -> _Command:
        for option in reversed(options):
            command = option(command)
        return command

    return add_options


def format_choices(choices: Iterable[str]) -> str:
    """Return the metavar of an option whose value the Python API validates."""
    return f"[{'|'.join(choices)}]"


@contextmanager
def require_extra(name: str) -> Iterator[None]:
    """Turn a failed import within the block into an error that names the extra to install."""
    try:
        yield
    except ModuleNotFoundError as error:
        command = click.get_current_context().info_name
        raise InputError(
            f"`{command}` needs the {name} extra ({error.name} is missing): "
            f"in the project's directory, run pip install '.[{name}]'"
        ) from error


def format_json(value: object) -> str:
    return json.dumps(value, indent=2, ensure_ascii=False)
