"""The commands that write a directory: build, prune, export and align.

Each option has the name of its keyword in the Python API, which validates it.
"""

from pathlib import Path
from typing import Any

import click

import phoneprune_edge
from phoneprune_edge.cli.options import (
    combine_options,
    format_choices,
    format_json,
    json_option,
    make_languages_option,
    require_extra,
)
from phoneprune_edge.cli.parameter_types import PATH
from phoneprune_edge.compression.config import DEFAULT_TEACHER_EPOCHS, METHODS, PruningConfig
from phoneprune_edge.errors import BuildError
from phoneprune_edge.planning.constraints import PRESETS
from phoneprune_edge.workflows.arguments import DEFAULT_ALIGNMENT_MODEL
from phoneprune_runtime.artifact.manifest import RUNTIME_TARGETS, THIRD_PARTY_TARGETS

_output_option = click.option(
    "-o", "--output", type=PATH, required=True, help="The directory to write."
)
_speech_options = combine_options(
    click.option(
        "--calibration",
        type=PATH,
        multiple=True,
        help="Calibration speech: an audio directory, a corpus or a manifest. May be repeated.",
    ),
    make_languages_option("A language to keep, such as en."),
)
_pruning_options = combine_options(
    click.option(
        "--sparsity",
        type=float,
        help="Fraction of attention and feed-forward weights to remove.  "
        f"[default: {PruningConfig.sparsity}]",
    ),
    click.option(
        "--method",
        metavar=format_choices(METHODS),
        help=f"Unstructured pruning method.  [default: {PruningConfig.method}]",
    ),
    click.option(
        "--gamma",
        type=float,
        help="Weight of the focus score against the general saliency.  "
        f"[default: {PruningConfig.gamma}]",
    ),
    click.option(
        "--triplets",
        type=int,
        help=f"Number of contrastive triplets.  [default: {PruningConfig.triplet_count}]",
    ),
    click.option(
        "--recovery",
        type=float,
        help="Epochs of distillation after pruning, such as 0.5 or 2.  "
        f"[default: {PruningConfig.distillation_epochs:g}, "
        f"or {DEFAULT_TEACHER_EPOCHS:g} with --teacher]",
    ),
    click.option(
        "--teacher",
        metavar="MODEL",
        help="A larger Whisper checkpoint to distill from. It needs no transcripts.",
    ),
    click.option(
        "--contrasts",
        type=PATH,
        multiple=True,
        help="A contrast table that extends the built-in ones. May be repeated.",
    ),
)
_export_options = combine_options(
    click.option(
        "--target",
        metavar=format_choices(RUNTIME_TARGETS + THIRD_PARTY_TARGETS),
        default="native",
        show_default=True,
        help="The runtime that is to load the artifact.",
    ),
    click.option(
        "--no-fold", is_flag=True, help="Disable padding compression: always encode 30 s."
    ),
)


@click.command()
@click.argument("model")
@_output_option
@_speech_options
@click.option(
    "--preset",
    metavar=format_choices(PRESETS),
    help="dense: 8 bits, not pruned. balanced: smaller and faster at the same accuracy. "
    "small: minimum size.  [default: balanced]",
)
@click.option("--max-size", metavar="SIZE", help="Maximum artifact size, such as 40MB or 40MiB.")
@click.option(
    "--max-latency",
    metavar="TIME",
    help="Maximum mean time per clip on this machine, such as 80ms.",
)
@click.option(
    "--max-loss",
    metavar="FRACTION",
    help="Maximum relative increase in WER or CER over MODEL, such as 10%.",
)
@_pruning_options
@click.option(
    "--validation",
    type=PATH,
    multiple=True,
    help="Validation speech, in place of held-out calibration speakers. May be repeated.",
)
@click.option("--keep-checkpoint", type=PATH, help="Also write the pruned checkpoint here.")
@_export_options
@json_option
def build(model: str, output: Path, no_fold: bool, as_json: bool, **options: Any) -> None:
    """Prune, quantize, export and validate a model.

    MODEL is a hub name or a directory.
    """
    from phoneprune_edge.reporting.text import format_build

    failure = None
    try:
        with require_extra("build"):
            report = phoneprune_edge.build_artifact(model, output, fold=not no_fold, **options)
    except BuildError as error:
        report, failure = error.report, error
    click.echo(format_json(report.to_dict()) if as_json else format_build(report))
    if failure:
        raise failure


@click.command()
@click.argument("model")
@_output_option
@_speech_options
@_pruning_options
@json_option
def prune(model: str, output: Path, as_json: bool, **options: Any) -> None:
    """Write a pruned checkpoint of a model.

    MODEL is a hub name or a directory.
    """
    from phoneprune_edge.reporting.text import format_pruning

    given = {name: value for name, value in options.items() if value is not None}
    with require_extra("build"):
        report = phoneprune_edge.prune_checkpoint(model, output, **given)
    click.echo(format_json(report.to_dict()) if as_json else format_pruning(report))


@click.command()
@click.argument("checkpoint")
@_output_option
@_speech_options
@_export_options
@json_option
def export(checkpoint: str, output: Path, no_fold: bool, as_json: bool, **options: Any) -> None:
    """Quantize a checkpoint and write its ONNX artifact.

    CHECKPOINT is a hub name or a directory, pruned or not.
    """
    from phoneprune_edge.reporting.text import format_export

    with require_extra("build"):
        report = phoneprune_edge.export_artifact(checkpoint, output, fold=not no_fold, **options)
    click.echo(format_json(report.to_dict()) if as_json else format_export(report))


@click.command()
@click.argument("speech", type=PATH, nargs=-1, required=True)
@_output_option
@make_languages_option("Align only this language.")
@click.option(
    "--model",
    default=DEFAULT_ALIGNMENT_MODEL,
    show_default=True,
    help="The checkpoint or artifact that supplies a missing transcript or language.",
)
@json_option
def align(speech: tuple[Path, ...], output: Path, as_json: bool, **options: Any) -> None:
    """Force-align SPEECH, and write TextGrids of words and phones."""
    from phoneprune_edge.reporting.text import format_alignment

    with require_extra("build"):
        report = phoneprune_edge.align_speech(speech, output, **options)
    click.echo(format_json(report.to_dict()) if as_json else format_alignment(report))
