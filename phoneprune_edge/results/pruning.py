"""The result of pruning. Pruned checkpoints and artifacts store a copy."""

from dataclasses import dataclass

from phoneprune_edge.results.record import Record


@dataclass(frozen=True)
class TripletReport(Record):
    """The contrastive triplets that the focus score was measured on."""

    count: int
    minimal_pairs: int  # triplets whose target and distractor words differ in one phoneme
    scarce_contrasts: list[str]  # contrasts with too few occurrences in the calibration speech
    languages_without_table: list[str]


@dataclass(frozen=True)
class BlockReport(Record):
    """What remains of one attention or feed-forward block."""

    name: str
    source_units: int  # heads or neurons
    kept_units: int
    source_weights: int
    kept_weights: int
    bits: list[int]  # of each matrix
    # Kept weights that both magnitude and the general saliency alone would have pruned.
    rescued: int
    most_lifted: str | None  # the rescued weight or unit with the largest saliency multiplier


@dataclass(frozen=True)
class PruningReport(Record):
    """How a model was pruned, and on what speech."""

    method: str
    sparsity: float  # the fraction of attention and feed-forward weights that was removed
    gamma: float  # 0 if no triplet was scored
    triplets: TripletReport
    recovery_passes: float  # distillation epochs
    minutes: dict[str, float]  # of calibration speech, by language
    synthetic_speech: bool
    covers: list[str]  # the input conditions that calibration included, such as "timestamps"
    blocks: list[BlockReport]
    source_tokens: int  # vocabulary size before trimming
    kept_tokens: int
    embedding_bits: int
    # Log odds of an unsupported language above which the runtime may withhold text.
    rejection_threshold: float | None = None
    teacher: str | None = None  # the model that distillation learned from, if not the source
