"""The commands that measure a finished model: evaluate, verify, profile and inspect."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

import click

import phoneprune_edge
from phoneprune_edge.cli.options import (
    format_choices,
    format_json,
    full_window_option,
    json_option,
    make_languages_option,
    require_extra,
    threads_option,
)
from phoneprune_edge.cli.parameter_types import PATH
from phoneprune_edge.errors import VerificationError
from phoneprune_edge.hosts import HOST_TARGETS


@click.command()
@click.argument("model")
@click.argument("speech", type=PATH, nargs=-1, required=True)
@make_languages_option("Score only this language.")
@click.option(
    "--baseline",
    "baselines",
    multiple=True,
    help="Another artifact or checkpoint, for a paired error ratio. May be repeated.",
)
@threads_option
@json_option
def evaluate(model: str, speech: tuple[Path, ...], as_json: bool, **options: Any) -> None:
    """Measure WER or CER on transcribed SPEECH.

    MODEL is an artifact or a checkpoint.
    """
    from phoneprune_edge.reporting.text import format_evaluation

    with require_extra("build"):
        report = phoneprune_edge.evaluate_model(model, speech, **options)
    click.echo(format_json(report.to_dict()["languages"]) if as_json else format_evaluation(report))


@click.command()
@click.argument("artifact", type=PATH)
@click.argument("speech", type=PATH, nargs=-1, required=True)
@click.option(
    "--source", help="The checkpoint to compare with.  [default: the artifact's hub model]"
)
@click.option(
    "--host",
    metavar=format_choices(HOST_TARGETS),
    help="The runtime to load the artifact in.  [default: the target's own]",
)
@make_languages_option("Transcribe only this language.")
@click.option(
    "--degrade",
    is_flag=True,
    help="Pass a quarter of the clips through a simulated telephone line, codec or noisy room.",
)
@threads_option
@json_option
def verify(artifact: Path, speech: tuple[Path, ...], as_json: bool, **options: Any) -> None:
    """Compare ARTIFACT in its real host with the source model."""
    from phoneprune_edge.reporting.text import format_verification

    failure = None
    try:
        with require_extra("build"):
            report = phoneprune_edge.verify_artifact(artifact, speech, **options)
    except VerificationError as error:
        report, failure = error.report, error
    click.echo(format_json(report.to_dict()) if as_json else format_verification(report))
    if failure:
        raise failure


@click.command()
@click.argument("artifact", type=PATH)
@click.argument("audio", type=PATH, nargs=-1, required=True)
@make_languages_option("The language, such as en, or a candidate for detection.")
@click.option("--runs", type=int, default=10, show_default=True, help="Timed runs of each file.")
@threads_option
@full_window_option
@json_option
def profile(
    artifact: Path,
    audio: tuple[Path, ...],
    languages: tuple[str, ...],
    runs: int,
    threads: int | None,
    full_window: bool,
    as_json: bool,
) -> None:
    """Measure latency by stage and operator, and peak memory."""
    from phoneprune_edge.reporting.text import format_profile
    from phoneprune_runtime.profiling import profile_artifact

    report = profile_artifact(
        artifact, audio, languages, threads=threads, runs=runs, full_window=full_window
    )
    click.echo(format_json(asdict(report)) if as_json else format_profile(report))


@click.command()
@click.argument("artifact", type=PATH)
@json_option
def inspect(artifact: Path, as_json: bool) -> None:
    """Show the sizes, pruning and validation of ARTIFACT."""
    from phoneprune_edge.reporting.text import format_artifact

    report = phoneprune_edge.inspect_artifact(artifact)
    click.echo(format_json(report.to_dict()) if as_json else format_artifact(report))
