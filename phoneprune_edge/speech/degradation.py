"""Degrade a reproducible quarter of a sequence of clips, so that a comparison covers poor audio."""

import numpy as np

from phoneprune_edge.speech.augmentation import augment_audio
from phoneprune_edge.speech.transmission import simulate_codec, simulate_telephone
from phoneprune_runtime.audio.constants import SAMPLE_RATE, Samples

_GROUP_SIZE = 4  # one clip of each group of consecutive clips is degraded
_DEGRADATIONS = (
    ("telephone", simulate_telephone),
    ("noise and reverberation", augment_audio),
    ("lossy codec", simulate_codec),
)
_MIN_SECONDS, _MAX_SECONDS = 0.25, 120  # the filters take one FFT of the whole clip


def degrade_selected_clip(samples: Samples, clip_index: int) -> tuple[Samples, str | None]:
    """Return the degraded samples and the degradation's name, or else `samples` and None.

    The selection within a group is pseudorandom, since clips are often in round-robin order by
    speaker. The sample count does not change.
    """
    group_index, index_in_group = divmod(clip_index, _GROUP_SIZE)
    rng = np.random.default_rng(group_index)
    is_selected = index_in_group == rng.integers(_GROUP_SIZE)
    has_supported_length = _MIN_SECONDS <= len(samples) / SAMPLE_RATE <= _MAX_SECONDS
    if not (is_selected and has_supported_length and samples.any()):
        return samples, None
    name, degrade = _DEGRADATIONS[group_index % len(_DEGRADATIONS)]
    return degrade(samples, rng), name
