"""The `phoneprune-edge` command. Heavy imports wait until a subcommand needs them."""

import io
import os
import sys
from typing import NoReturn

import click

# Imported first, on a shallow stack. From deep inside nested imports it takes 25 ms longer.
import numpy  # noqa: F401

from phoneprune_edge.cli.build_commands import align, build, export, prune
from phoneprune_edge.cli.diagnostics import describe_resource_error, print_log_records
from phoneprune_edge.cli.interruption import raise_on_interrupt
from phoneprune_edge.cli.measure_commands import evaluate, inspect, profile, verify
from phoneprune_edge.cli.repeated_options import SingleValueGroup
from phoneprune_edge.cli.transcribe_commands import serve, transcribe, web
from phoneprune_runtime.errors import InputError


@click.group(
    cls=SingleValueGroup,
    commands=[
        build,
        prune,
        export,
        align,
        transcribe,
        serve,
        web,
        evaluate,
        verify,
        profile,
        inspect,
    ],
)
@click.version_option(package_name="phoneprune-edge")
def cli() -> None:
    """Prune, quantize and run Whisper on a device."""
    click.get_current_context().with_resource(print_log_records())


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")  # Hangul must survive a Windows pipe
    try:
        with raise_on_interrupt():
            cli(prog_name="phoneprune-edge", standalone_mode=False)
    except click.exceptions.NoArgsIsHelpError as error:
        error.show()
        sys.exit(error.exit_code)
    except click.ClickException as error:
        _exit_with_error(error.format_message(), error.exit_code)
    except (click.Abort, KeyboardInterrupt):
        _exit_with_error("interrupted", 130)
    except (InputError, OSError) as error:
        _exit_with_error(describe_resource_error(error) or str(error), 1)
    except Exception as error:
        if not (message := describe_resource_error(error)):
            raise
        _exit_with_error(message, 1)


def _exit_with_error(message: str, status: int) -> NoReturn:
    try:
        if sys.stdout:
            sys.stdout.flush()
    except OSError:  # a full disk, which the interpreter would report again as it exits
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    click.echo(f"error: {' '.join(message.splitlines())}", err=True)
    sys.exit(status)
