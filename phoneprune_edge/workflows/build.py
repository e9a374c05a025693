"""`build`: validate the options, run the stages in staging directories, and publish the result."""

from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

from phoneprune_edge.common.staging import DestinationError, stage_directory
from phoneprune_edge.conversion.source_model import SourceModel
from phoneprune_edge.errors import BuildError, OptionError
from phoneprune_edge.phonetics.contrasts import load_contrast_tables
from phoneprune_edge.planning.constraints import DENSE
from phoneprune_edge.reporting.html import resolve_report_path, write_html_report
from phoneprune_edge.results.build import BuildReport
from phoneprune_edge.workflows import arguments
from phoneprune_edge.workflows.arguments import OneOrMoreLanguages, OneOrMorePaths, PathLike
from phoneprune_edge.workflows.build_stages import (
    BuildRequest,
    build_dense,
    build_pruned,
    describe_failed_validation,
)
from phoneprune_export.checkpoint_storage import CHECKPOINT_FORMAT
from phoneprune_export.targets import TARGETS
from phoneprune_runtime import InputError
from phoneprune_runtime.artifact.manifest import ARTIFACT_FORMAT


def build_artifact(
    model: PathLike,
    output_directory: PathLike,
    *,
    calibration: OneOrMorePaths = (),
    languages: OneOrMoreLanguages = (),
    preset: str | None = None,
    max_size: float | str | None = None,
    max_latency: float | str | None = None,
    max_loss: float | str | None = None,
    sparsity: float | None = None,
    method: str | None = None,
    recovery: float | None = None,
    teacher: PathLike | None = None,
    gamma: float | None = None,
    triplets: int | None = None,
    contrasts: OneOrMorePaths = (),
    validation: OneOrMorePaths = (),
    keep_checkpoint: PathLike | None = None,
    target: str = "native",
    fold: bool = True,
) -> BuildReport:
    """Prune, quantize and export a checkpoint, validate it on held-out speech, and write a report.

    The goal is one of: a `preset`; a budget (`max_size`, `max_latency`, `max_loss`); or a fixed
    sparsity (`sparsity`, `method`, or `recovery` alone). Without any, the preset is `balanced`.

    Args:
        model: A Whisper checkpoint's hub name or directory.
        output_directory: A new or empty directory, or an earlier artifact. It is replaced
            atomically, and the HTML report is written beside it.
        calibration: Audio directories, corpora or manifests. English alone needs none.
        languages: The languages to keep. By default, those of `calibration`.
        preset: `dense` (not pruned), `balanced` or `small`.
        max_size: The maximum size of the artifact: bytes, or a string such as `"40MB"`.
        max_latency: The maximum mean time for a clip on this machine: milliseconds, or a string
            such as `"0.2s"`.
        max_loss: The maximum relative increase in WER or CER over `model`: 0.1 or `"10%"`.
        sparsity: As in `prune_checkpoint`, and so are `method`, `recovery`, `teacher`, `gamma`,
            `triplets` and `contrasts`. None selects that function's default.
        validation: Speech to validate on, in place of held-out calibration speakers.
        keep_checkpoint: A directory for the pruned checkpoint too, to export it again later.
        target: As in `export_artifact`, and so is `fold`.

    Returns:
        The reports of pruning, export and validation. The verdict is passed or inconclusive.

    Raises:
        OptionError: An argument is invalid, or conflicts with another.
        InfeasiblePlanError: No plan is estimated to satisfy the budget. Nothing was built.
        BuildError: A model was built but missed the goal, or an output could not be written.
            Only a fixed sparsity writes a model that failed validation.
        ParityError: The graphs do not reproduce the checkpoint's predictions.
        InputError: The model, the speech or an output directory cannot be used.
    """
    constraints = arguments.parse_constraints(
        preset=preset,
        max_size=max_size,
        max_latency=max_latency,
        max_loss=max_loss,
        sparsity=sparsity,
        method=method,
        recovery=recovery,
        teacher=teacher,
    )
    config = arguments.parse_pruning_config(
        sparsity=sparsity,
        method=method,
        gamma=gamma,
        triplets=triplets,
        recovery=recovery,
        teacher=teacher,
        contrasts=contrasts,
    )
    pruning_option = arguments.find_given_option(
        gamma=gamma,
        triplets=triplets,
        recovery=recovery,
        teacher=teacher,
        contrasts=config.contrast_paths or None,
        keep_checkpoint=keep_checkpoint,
    )
    if constraints == DENSE and pruning_option:
        raise OptionError(
            f"preset dense and {pruning_option} exclude each other: dense prunes nothing"
        )
    output_path = arguments.parse_path("output_directory", output_directory).resolve()
    checkpoint_path = None
    if keep_checkpoint is not None:
        checkpoint_path = arguments.parse_path("keep_checkpoint", keep_checkpoint).resolve()
        _require_disjoint(checkpoint_path, output_path)
    request = BuildRequest(
        source=SourceModel(arguments.parse_model("model", model)),
        calibration_paths=arguments.parse_paths("calibration", calibration),
        validation_paths=arguments.parse_paths("validation", validation),
        languages=arguments.parse_language_codes(languages),
        constraints=constraints,
        config=config,
        contrast_tables=load_contrast_tables(config.contrast_paths),
        target=TARGETS[arguments.parse_choice("target", target, TARGETS)],
        compress_padding=arguments.parse_flag("fold", fold),
    )
    request.target.validate_languages(request.languages)
    return _build_and_publish(request, output_path, checkpoint_path)


def _require_disjoint(checkpoint_path: Path, output_path: Path) -> None:
    if checkpoint_path.is_relative_to(output_path) or output_path.is_relative_to(checkpoint_path):
        raise OptionError(
            "keep_checkpoint and the output directory must not contain each other, "
            f"got {checkpoint_path} and {output_path}"
        )


def _build_and_publish(
    request: BuildRequest, output_path: Path, checkpoint_path: Path | None
) -> BuildReport:
    failures, artifact_path = [], output_path
    with ExitStack() as artifact_context, ExitStack() as checkpoint_context:
        staging = artifact_context.enter_context(
            stage_directory(
                output_path, ARTIFACT_FORMAT, precondition=lambda: resolve_report_path(output_path)
            )
        )
        checkpoint_directory = None
        if checkpoint_path:
            checkpoint_staging = stage_directory(checkpoint_path, CHECKPOINT_FORMAT)
            checkpoint_directory = checkpoint_context.enter_context(
                checkpoint_staging
            ).output_directory
        if request.constraints == DENSE:
            report = build_dense(request, staging)
        else:
            report = build_pruned(request, staging, checkpoint_directory)
        # Each output is published on its own, so that one's failure does not discard the other.
        try:
            checkpoint_context.close()
        except DestinationError as error:
            failures.append(str(error))
        try:
            artifact_context.close()
        except DestinationError as error:
            failures.append(str(error))
            artifact_path = error.output_directory
    try:
        report = replace(report, page=str(write_html_report(artifact_path, report.check.changed)))
    except (InputError, OSError) as error:
        failures.append(
            f"the HTML report of the artifact in {artifact_path} was not written: {error}"
        )
    if cause := describe_failed_validation(report.check):
        failures.insert(0, f"{cause}. --sparsity wrote the model to {artifact_path} regardless")
    if failures:
        raise BuildError("; ".join(failures), report)
    return report
