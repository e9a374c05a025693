"""Run a benchmark's command line."""

import click

from phoneprune_edge.cli.diagnostics import print_log_records
from phoneprune_runtime import InputError


def run_benchmark(command: click.Command) -> None:
    """Run `command` with the library's log records and progress bars on standard error."""
    with print_log_records():
        try:
            command()
        except InputError as error:
            raise SystemExit(f"error: {error}") from None
