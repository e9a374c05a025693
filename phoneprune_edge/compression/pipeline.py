"""Compress the source model, and record how."""

import logging
from dataclasses import replace

from phoneprune_edge.calibration.statistics import CalibrationStatistics
from phoneprune_edge.calibration.unsupported_languages import measure_rejection_threshold
from phoneprune_edge.compression.config import PruningConfig
from phoneprune_edge.compression.distillation import run_distillation
from phoneprune_edge.compression.plan import CompressionPlan, apply_plan
from phoneprune_edge.compression.saliency import make_triplet_config
from phoneprune_edge.compression.summary import summarize_blocks
from phoneprune_edge.compression.unstructured import prune_unstructured
from phoneprune_edge.model.hardware import get_device
from phoneprune_edge.results.pruning import PruningReport
from phoneprune_export.checkpoint import Checkpoint
from phoneprune_export.weight_names import EMBEDDING

_logger = logging.getLogger(__name__)


def compress_model(
    statistics: CalibrationStatistics,
    config: PruningConfig,
    plan: CompressionPlan | None = None,
    is_synthetic_speech: bool = False,
    teacher_statistics: CalibrationStatistics | None = None,
) -> tuple[Checkpoint, PruningReport]:
    """Apply `plan`, or without one prune to `config.sparsity`. The checkpoint stores the report."""
    if get_device() != "cpu":
        _logger.info("Pruning on %s.", get_device())
    triplets = statistics.summarize_triplets(make_triplet_config(config))
    if plan:
        pruned = apply_plan(statistics, config, plan, teacher_statistics)
    else:
        pruned = prune_unstructured(statistics, config)
        if epochs := config.distillation_epochs:
            load_factors = statistics.compute_kfac_factors().load_factors
            pruned = run_distillation(pruned, statistics, load_factors, epochs, teacher_statistics)
    blocks = summarize_blocks(statistics, config, pruned)
    kept_count = sum(block.kept_weights for block in blocks)
    uses_examples = config.distillation_epochs > 0 or config.method in ("phoneprune", "obs")
    report = PruningReport(
        method=config.method,
        sparsity=1 - kept_count / sum(block.source_weights for block in blocks),
        gamma=config.gamma if triplets.count else 0,
        triplets=triplets,
        recovery_passes=config.distillation_epochs,
        teacher=teacher_statistics.checkpoint.source if teacher_statistics else None,
        minutes={
            language: sum(utterance.duration_seconds for utterance in utterances) / 60
            for language, utterances in statistics.speech.items()
        },
        synthetic_speech=is_synthetic_speech,
        covers=statistics.compute_conditions() if uses_examples else [],
        blocks=blocks,
        source_tokens=statistics.checkpoint.dimensions.vocabulary_size,
        kept_tokens=pruned.dimensions.vocabulary_size,
        embedding_bits=pruned.get_bit_width(EMBEDDING),
        rejection_threshold=measure_rejection_threshold(
            pruned, statistics.speech, statistics.padding_compression
        ),
    )
    return replace(pruned, pruning_metadata=report.to_dict()), report
