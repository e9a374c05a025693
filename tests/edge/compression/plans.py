"""Compression plans that do not need the planner."""

from phoneprune_edge.compression.plan import CompressionPlan
from phoneprune_export.weight_names import EMBEDDING, runs_on_encoder_frames


def make_plan(statistics, bits=8, step=0, unit_counts=None, embedding_bits=8):
    """Blocks that `unit_counts` omits keep all their units. The encoder's kernel has 8 bits.

    With an `embedding_bits` of None, the embedding is variable-rate.
    """
    matrix_bits = {
        name: 8 if runs_on_encoder_frames(name) else bits for name in statistics.matrix_names
    }
    return CompressionPlan(
        unit_counts=statistics.checkpoint.dimensions.unit_counts | (unit_counts or {}),
        step=step,
        bits=matrix_bits | ({EMBEDDING: embedding_bits} if embedding_bits else {}),
    )
