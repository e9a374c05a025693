"""The stages of `build`: calibrate, plan, compress, convert and validate, into a staging area."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from statistics import fmean

from phoneprune_edge.calibration.cache import compute_digest
from phoneprune_edge.calibration.data import find_calibration_clips, list_clips, split_speech
from phoneprune_edge.calibration.statistics import CalibrationStatistics, open_statistics
from phoneprune_edge.common.staging import Staging
from phoneprune_edge.compression.config import PruningConfig
from phoneprune_edge.compression.pipeline import compress_model
from phoneprune_edge.compression.plan import CompressionPlan
from phoneprune_edge.compression.teacher import prepare_teacher
from phoneprune_edge.conversion.baseline import BaselineModel
from phoneprune_edge.conversion.convert import Conversion, convert_checkpoint
from phoneprune_edge.conversion.float_reference import export_float_reference
from phoneprune_edge.conversion.languages import (
    drop_unsupported_languages,
    read_labelled_clips,
    select_languages,
)
from phoneprune_edge.conversion.source_model import SourceModel
from phoneprune_edge.errors import BuildError, InfeasiblePlanError
from phoneprune_edge.evaluation.held_out import ValidationSet, load_validation_sets
from phoneprune_edge.evaluation.validation import (
    AccuracyValidator,
    ReferenceHypotheses,
    transcribe_validation_sets,
    transcribe_with_source,
)
from phoneprune_edge.phonetics.contrasts import ContrastTable
from phoneprune_edge.planning.constraints import FIXED_SPARSITY, BuildConstraints
from phoneprune_edge.planning.divergence import predict_error_increases
from phoneprune_edge.planning.search import calibrate_cost_model, search_plans
from phoneprune_edge.results.build import BuildAttempt, BuildReport
from phoneprune_edge.results.pruning import PruningReport
from phoneprune_edge.results.validation import SYNTHETIC_SPEECH, ValidationReport
from phoneprune_edge.speech.bundled_data import read_sample_clips
from phoneprune_edge.speech.clips import Clip, group_by_language
from phoneprune_export.checkpoint import Checkpoint
from phoneprune_export.checkpoint_storage import save_checkpoint
from phoneprune_export.targets import Target
from phoneprune_runtime import InputError, Transcriber
from phoneprune_runtime.artifact.directories import get_directory_size
from phoneprune_runtime.artifact.manifest import read_manifest, write_manifest
from phoneprune_runtime.languages import require_language

# With fewer validation clips, a plan at the limit cannot pass, so the search starts conservatively.
_MIN_CLIPS_TO_START_AT_LIMIT = 100


@dataclass(frozen=True)
class BuildRequest:
    """The validated arguments of `build_artifact`."""

    source: SourceModel
    calibration_paths: list[Path]
    validation_paths: list[Path]
    languages: list[str]
    constraints: BuildConstraints
    config: PruningConfig
    contrast_tables: dict[str, ContrastTable]
    target: Target
    compress_padding: bool


@dataclass(frozen=True)
class _AttemptLog:
    """Validates each artifact that is written to `directory`, and keeps the reports."""

    constraints: BuildConstraints
    validator: AccuracyValidator
    directory: Path
    reports: list[BuildReport] = field(default_factory=list)

    def validate_attempt(
        self,
        conversion: Conversion,
        pruning: PruningReport | None = None,
        expected_losses: Sequence[float] = (),
    ) -> BuildAttempt:
        """Validate the converted artifact, and store the result in its manifest."""
        validation = self.validator.validate(
            conversion.runnable_directory, self.constraints.max_loss
        )
        latency_ms = validation.built_ms.total if validation.built_ms else None
        worst_loss = max(expected_losses, default=None)
        mean_loss = fmean(expected_losses) if expected_losses else None
        earlier = self.reports[-1].attempts if self.reports else []

        def make_report(size_bytes: int) -> BuildReport:
            attempt = BuildAttempt(
                size_bytes, latency_ms, worst_loss, validation.verdict, mean_loss
            )
            export = replace(conversion.report, size_bytes=size_bytes)
            attempts = [*earlier, attempt]
            return BuildReport(
                self.constraints.name, pruning, export, validation, attempts, page=None
            )

        stored = make_report(conversion.report.size_bytes).to_stored_validation().to_dict()
        write_manifest(replace(read_manifest(self.directory), validation=stored), self.directory)
        self.reports.append(make_report(get_directory_size(self.directory)))  # with that manifest
        return self.reports[-1].attempts[-1]

    def make_error(self, explanation: str) -> BuildError:
        report = self.reports[-1]
        cause = describe_failed_validation(report.check)
        return BuildError(f"{cause}; {explanation}" if cause else explanation, report)


def build_dense(request: BuildRequest, staging: Staging) -> BuildReport:
    """Export the source unpruned. Only SmoothQuant sees the speech, so all of it may validate."""
    source, supported = request.source, request.source.supported_languages
    detector = BaselineModel(source, staging.scratch_directory, request.compress_padding)
    clips = read_labelled_clips(detector, request.calibration_paths, request.languages)
    selected = select_languages(source, request.languages, clips)
    checkpoint = source.load_checkpoint([require_language(code, supported) for code in selected])
    languages = drop_unsupported_languages(checkpoint.languages, request.target)
    checkpoint = replace(checkpoint, languages=languages)

    sets = load_validation_sets([clip for clip in clips if clip.language in languages])
    validation_clips = _read_validation_clips(detector, request.validation_paths, languages, clips)
    sets |= load_validation_sets(validation_clips, is_explicit=True)
    if not sets and "en" in languages:
        bundled = load_validation_sets(read_sample_clips())["en"]
        sets = {"en": replace(bundled, origin=SYNTHETIC_SPEECH)}

    conversion = _convert_for_target(checkpoint, clips, request, staging)
    dense_directory = conversion.runnable_directory
    references = _transcribe_references(checkpoint, dense_directory, sets, staging)
    validator = AccuracyValidator(sets, references, dense_directory, request.contrast_tables)
    log = _AttemptLog(request.constraints, validator, staging.output_directory)
    if log.validate_attempt(conversion).verdict == "failed":
        raise log.make_error("nothing was written, but `export` writes this model unvalidated")
    return log.reports[-1]


def build_pruned(
    request: BuildRequest, staging: Staging, checkpoint_directory: Path | None
) -> BuildReport:
    """Compress the source to a fixed sparsity, or search for a plan that meets the constraints."""
    baseline = BaselineModel(request.source, staging.scratch_directory, request.compress_padding)
    calibration = find_calibration_clips(baseline, request.calibration_paths, request.languages)
    languages = sorted(group_by_language(calibration.clips))
    languages = drop_unsupported_languages(languages, request.target)
    clips = [clip for clip in calibration.clips if clip.language in languages]
    validation_clips = _read_validation_clips(baseline, request.validation_paths, languages, clips)
    speech, sets = split_speech(replace(calibration, clips=clips), validation_clips)
    teacher = prepare_teacher(request.config, request.source, speech, staging.scratch_directory)

    with open_statistics(baseline, speech) as statistics:
        references = _load_or_transcribe_references(statistics, sets, staging)
        validator = AccuracyValidator(sets, references, baseline.directory, request.contrast_tables)
        log = _AttemptLog(request.constraints, validator, staging.output_directory)

        def build_plan(plan: CompressionPlan | None) -> BuildAttempt:
            pruned, pruning = compress_model(
                statistics, request.config, plan, calibration.is_synthetic, teacher
            )
            expected_losses = []
            if plan and not teacher:  # a teacher is meant to move the model away from the source
                expected_losses = predict_error_increases(statistics, pruned, validator)
            conversion = _convert_for_target(pruned, list_clips(speech), request, staging)
            if checkpoint_directory:
                save_checkpoint(pruned, checkpoint_directory)
            del pruned  # validation needs the memory
            return log.validate_attempt(conversion, pruning, expected_losses)

        if request.constraints == FIXED_SPARSITY:
            build_plan(None)
            return log.reports[-1]
        cost_model, latency_scale = calibrate_cost_model(
            statistics, request.config, validator, request.target
        )
        min_clip_count = min((len(s.samples) for s in sets.values()), default=0)
        start_at_limit = min_clip_count >= _MIN_CLIPS_TO_START_AT_LIMIT
        try:
            search_plans(cost_model, latency_scale, request.constraints, build_plan, start_at_limit)
        except InfeasiblePlanError as error:
            if not log.reports:
                raise
            raise log.make_error(str(error)) from error
        return log.reports[-1]


def describe_failed_validation(validation: ValidationReport) -> str | None:
    failed = (result for result in validation.languages if result.verdict == "failed")
    causes = " and ".join(f"{result.language} ({result.reason})" for result in failed)
    return f"validation failed in {causes}" if causes else None


def _read_validation_clips(
    baseline: BaselineModel, paths: list[Path], languages: list[str], calibration_clips: list[Clip]
) -> list[Clip]:
    clips = read_labelled_clips(
        baseline, paths, languages, split="test", probe_clips=calibration_clips
    )
    if paths and not clips:
        raise InputError(f"{paths[0]} has no speech in the artifact's languages")
    return clips


def _convert_for_target(
    checkpoint: Checkpoint, clips: list[Clip], request: BuildRequest, staging: Staging
) -> Conversion:
    return convert_checkpoint(
        checkpoint,
        staging.output_directory,
        staging.scratch_directory,
        clips=clips,
        target=request.target,
        compress_padding=request.compress_padding,
    )


def _transcribe_references(
    source: Checkpoint, dense_directory: Path, sets: dict[str, ValidationSet], staging: Staging
) -> ReferenceHypotheses:
    if not sets:
        return ReferenceHypotheses(source={}, control={}, dense={})
    with export_float_reference(source, staging.scratch_directory) as directory:
        source_texts, control_texts = transcribe_with_source(Transcriber(directory), sets)
    dense_texts = transcribe_validation_sets(Transcriber(dense_directory), sets, "dense")
    return ReferenceHypotheses(source_texts, control_texts, dense_texts)


def _load_or_transcribe_references(
    statistics: CalibrationStatistics, sets: dict[str, ValidationSet], staging: Staging
) -> ReferenceHypotheses:
    key_parts: list[object] = []
    for language, validation_set in sets.items():
        key_parts += [language, validation_set.is_transcribed]
        key_parts += [sample.audio for sample in validation_set.samples]
    source, dense_directory = statistics.checkpoint, statistics.baseline.directory
    values = statistics.cache.get_or_compute_json(
        f"references-{compute_digest(*key_parts)}",
        lambda: asdict(_transcribe_references(source, dense_directory, sets, staging)),
    )
    return ReferenceHypotheses(**values)
