"""`export`: from a checkpoint, pruned or not, to an artifact."""

from dataclasses import replace

from phoneprune_edge.common.staging import stage_directory
from phoneprune_edge.conversion.baseline import BaselineModel
from phoneprune_edge.conversion.convert import convert_checkpoint
from phoneprune_edge.conversion.languages import (
    drop_unsupported_languages,
    read_labelled_clips,
    select_languages,
)
from phoneprune_edge.conversion.parity import PROBE_CLIP_COUNT
from phoneprune_edge.conversion.source_model import SourceModel
from phoneprune_edge.results.export import ExportReport
from phoneprune_edge.workflows import arguments
from phoneprune_edge.workflows.arguments import OneOrMoreLanguages, OneOrMorePaths, PathLike
from phoneprune_export.targets import TARGETS
from phoneprune_runtime.artifact.manifest import ARTIFACT_FORMAT


def export_artifact(
    model: PathLike,
    output_directory: PathLike,
    *,
    calibration: OneOrMorePaths = (),
    languages: OneOrMoreLanguages = (),
    target: str = "native",
    fold: bool = True,
) -> ExportReport:
    """Quantize a checkpoint to 8 bits, write its ONNX graphs, and check their parity with torch.

    Args:
        model: A Whisper checkpoint's hub name or directory, or a pruned checkpoint's directory.
        output_directory: A new or empty directory, or an earlier artifact. It is replaced
            atomically.
        calibration: Speech for the parity checks. By default, bundled synthetic English clips.
        languages: The artifact's languages. By default, those that the model is configured for,
            or else all that it has.
        target: The runtime that is to load the artifact: `native`, `ort-mobile`, `web`,
            `sherpa-onnx` or `optimum`.
        fold: Whether to apply padding compression. If not, the encoder always takes 30 s.

    Returns:
        The artifact's size and languages, and the outcome of the parity checks.

    Raises:
        OptionError: An argument is invalid.
        ParityError: The graphs do not reproduce the checkpoint's predictions.
        DestinationError: The finished artifact could not replace `output_directory`.
        InputError: The model, the speech or `output_directory` cannot be used.
    """
    source = SourceModel(arguments.parse_model("model", model))
    output_path = arguments.parse_path("output_directory", output_directory)
    calibration_paths = arguments.parse_paths("calibration", calibration)
    codes = arguments.parse_language_codes(languages)
    export_target = TARGETS[arguments.parse_choice("target", target, TARGETS)]
    compress_padding = arguments.parse_flag("fold", fold)
    export_target.validate_languages(codes)

    with stage_directory(output_path, ARTIFACT_FORMAT) as staging:
        baseline = BaselineModel(source, staging.scratch_directory, compress_padding)
        clips = read_labelled_clips(
            baseline, calibration_paths, codes, max_detected_clips=4 * PROBE_CLIP_COUNT
        )
        # The languages of the speech matter only if they override a configured language.
        if not codes and source.default_languages:
            codes = select_languages(source, [], clips)
        checkpoint = source.load_checkpoint(codes)
        codes = drop_unsupported_languages(checkpoint.languages, export_target)
        conversion = convert_checkpoint(
            replace(checkpoint, languages=codes),
            staging.output_directory,
            staging.scratch_directory,
            clips=clips,
            target=export_target,
            compress_padding=compress_padding,
        )
    return conversion.report
