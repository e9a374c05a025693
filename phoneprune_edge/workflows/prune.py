"""`prune`: from a Whisper checkpoint and speech to a pruned checkpoint."""

from phoneprune_edge.calibration.data import find_calibration_clips, load_speech
from phoneprune_edge.calibration.statistics import open_statistics
from phoneprune_edge.common.staging import stage_directory
from phoneprune_edge.compression.config import PruningConfig
from phoneprune_edge.compression.pipeline import compress_model
from phoneprune_edge.compression.teacher import prepare_teacher
from phoneprune_edge.conversion.baseline import BaselineModel
from phoneprune_edge.conversion.source_model import SourceModel
from phoneprune_edge.phonetics.contrasts import load_contrast_tables
from phoneprune_edge.results.pruning import PruningReport
from phoneprune_edge.workflows import arguments
from phoneprune_edge.workflows.arguments import OneOrMoreLanguages, OneOrMorePaths, PathLike
from phoneprune_export.checkpoint_storage import CHECKPOINT_FORMAT, save_checkpoint


def prune_checkpoint(
    model: PathLike,
    output_directory: PathLike,
    *,
    calibration: OneOrMorePaths = (),
    languages: OneOrMoreLanguages = (),
    sparsity: float = PruningConfig.sparsity,
    method: str = PruningConfig.method,
    gamma: float = PruningConfig.gamma,
    triplets: int = PruningConfig.triplet_count,
    recovery: float | None = None,
    teacher: PathLike | None = None,
    contrasts: OneOrMorePaths = (),
) -> PruningReport:
    """Prune a checkpoint to a fixed unstructured sparsity, and save it for `export_artifact`.

    Args:
        model: A Whisper checkpoint's hub name or directory.
        output_directory: A new or empty directory, or an earlier pruned checkpoint. It is replaced
            atomically.
        calibration: Audio directories, corpora or manifests. English alone needs none.
        languages: The languages to keep. By default, those of `calibration`.
        sparsity: The fraction of attention and feed-forward weights to remove, at most 0.9.
        method: `phoneprune`, or one of the baselines `obs`, `paper`, `l1`, `l0` and `random`.
        gamma: The weight of the focus score against the general saliency, from 0 to 1.
        triplets: The number of contrastive triplets that the focus score is measured on.
        recovery: Epochs of distillation after pruning. By default 0, or 2 with `teacher`.
        teacher: A larger Whisper checkpoint that distillation learns from, in place of `model`.
        contrasts: Contrast tables that extend the built-in ones.

    Returns:
        The achieved sparsity, the calibration speech, and what remains of each block.

    Raises:
        OptionError: An argument is invalid.
        ParityError: The baseline's graphs do not reproduce the model's predictions.
        DestinationError: The finished checkpoint could not replace `output_directory`.
        InputError: The model, the speech or `output_directory` cannot be used.
    """
    source = SourceModel(arguments.parse_model("model", model))
    output_path = arguments.parse_path("output_directory", output_directory)
    calibration_paths = arguments.parse_paths("calibration", calibration)
    codes = arguments.parse_language_codes(languages)
    config = arguments.parse_pruning_config(
        sparsity=sparsity,
        method=method,
        gamma=gamma,
        triplets=triplets,
        recovery=recovery,
        teacher=teacher,
        contrasts=contrasts,
    )
    load_contrast_tables(config.contrast_paths)  # so that an invalid table fails at once

    with stage_directory(output_path, CHECKPOINT_FORMAT) as staging:
        baseline = BaselineModel(source, staging.scratch_directory)
        calibration_clips = find_calibration_clips(baseline, calibration_paths, codes)
        speech = load_speech(calibration_clips.clips)
        teacher_statistics = prepare_teacher(config, source, speech, staging.scratch_directory)
        with open_statistics(baseline, speech) as statistics:
            pruned, report = compress_model(
                statistics, config, None, calibration_clips.is_synthetic, teacher_statistics
            )
        save_checkpoint(pruned, staging.output_directory)
    return report
