"""Padding compression: a few encoder frames represent the silence that pads a clip to 30 s.

Fixed positions in the padding act as attention sinks, so truncating the padding, or sampling it at
even intervals, degrades accuracy. Instead, the padding positions are clustered by their hidden
states, and the encoder runs only on the medoid of each cluster: its *representative position*.

The *multiplicity* of an encoder frame is the number of positions that it represents. Attention
adds log(multiplicity) to the frame's scores (the *key bias*), which equals attending to that many
copies of it.

The manifest and the command line call this `fold`. It is unrelated to constant folding.
"""

from dataclasses import dataclass

import numpy as np

from phoneprune_export.arrays import FloatArray, IntArray
from phoneprune_export.dimensions import ENCODER_POSITION_COUNT
from phoneprune_runtime.audio.constants import SAMPLES_PER_ENCODER_FRAME

# Clips whose lengths are in the same bucket use the same representative positions.
BUCKET_FRAMES = 16
BUCKET_SAMPLES = BUCKET_FRAMES * SAMPLES_PER_ENCODER_FRAME


@dataclass(frozen=True)
class PaddingCompressionConfig:
    margin_frames: int  # padding frames after the end of the audio that stay uncompressed
    representative_count: int  # frames that represent the rest of the padding

    def to_stored_fields(self) -> dict[str, int]:
        """Return the value of `fold` in a manifest or a JSON report."""
        return {"margin": self.margin_frames, "groups": self.representative_count}


@dataclass(frozen=True)
class PaddingProfile:
    """A model's behaviour at each encoder position when that position holds padding."""

    distances: FloatArray  # [positions, positions], between hidden states
    attention: FloatArray  # [positions], the mean attention weight that each receives


@dataclass(frozen=True)
class PaddingCompression:
    """The representative positions for each bucket of clip lengths.

    The last bucket compresses nothing, and so gives the full window.
    """

    config: PaddingCompressionConfig | None  # None: padding compression is disabled
    start_positions: IntArray  # [buckets], the first position that is compressed
    representative_positions: IntArray  # [buckets, representatives]
    multiplicities: IntArray  # [buckets, representatives]

    def select_frames(self, sample_count: int) -> tuple[IntArray, IntArray]:
        """Return the position and the multiplicity of each encoder frame of a clip."""
        bucket = min(sample_count // BUCKET_SAMPLES, len(self.start_positions) - 1)
        uncompressed = np.arange(self.start_positions[bucket])
        return (
            np.concatenate([uncompressed, self.representative_positions[bucket]]),
            np.concatenate([np.ones_like(uncompressed), self.multiplicities[bucket]]),
        )


NO_PADDING_COMPRESSION = PaddingCompression(
    config=None,
    start_positions=np.array([ENCODER_POSITION_COUNT - 1]),
    representative_positions=np.array([[ENCODER_POSITION_COUNT - 1]]),
    multiplicities=np.array([[1]]),
)


def fit_padding_compression(
    profile: PaddingProfile, config: PaddingCompressionConfig
) -> PaddingCompression:
    """Cluster the padding positions of each bucket, weighted by the attention they receive."""
    cluster_count = config.representative_count
    first_start = BUCKET_FRAMES + config.margin_frames
    last_start = ENCODER_POSITION_COUNT - cluster_count
    starts = [*range(first_start, last_start, BUCKET_FRAMES), last_start]
    positions, multiplicities = [], []
    for start in starts:
        distances = profile.distances[start:, start:]
        medoids = _select_medoids(distances, profile.attention[start:], cluster_count)
        clusters = distances[medoids].argmin(axis=0)
        clusters[medoids] = np.arange(cluster_count)  # ties must not leave a cluster empty
        positions.append(start + medoids)
        multiplicities.append(np.bincount(clusters))
    return PaddingCompression(
        config, np.array(starts), np.array(positions), np.array(multiplicities)
    )


def _select_medoids(distances: FloatArray, point_weights: FloatArray, count: int) -> IntArray:
    """Greedy k-medoids: add the point that most reduces the weighted distance to the medoids."""
    min_distances = np.full(len(distances), distances.max())
    costs = point_weights @ distances  # the total cost if each point became the next medoid
    medoids: list[int] = []
    for _ in range(count):
        costs[medoids] = np.inf
        medoid = int(costs.argmin())
        medoids.append(medoid)
        reassigned = np.flatnonzero(distances[medoid] < min_distances)
        old_distances = min_distances[reassigned, None]
        new_distances = distances[medoid, reassigned, None]
        savings = np.clip(distances[reassigned], new_distances, old_distances) - new_distances
        costs -= point_weights[reassigned] @ savings
        min_distances[reassigned] = new_distances[:, 0]
    return np.sort(medoids)
