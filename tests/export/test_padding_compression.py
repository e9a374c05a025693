import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from phoneprune_export.dimensions import ENCODER_POSITION_COUNT
from phoneprune_export.transforms.padding_compression import (
    PaddingCompressionConfig,
    PaddingProfile,
    fit_padding_compression,
)


@pytest.fixture(scope="module")
def compression():
    """Fitted to padding whose positions are identical, except for two attention sinks."""
    states = np.zeros(ENCODER_POSITION_COUNT, np.float32)
    states[[700, 1200]] = 5, -5
    profile = PaddingProfile(distances=(states[:, None] - states) ** 2, attention=1 + states**2)
    config = PaddingCompressionConfig(margin_frames=16, representative_count=8)
    return fit_padding_compression(profile, config)


@given(st.integers(0, 480_000))
def test_audio_stays_uncompressed_and_multiplicities_sum_to_the_window(compression, sample_count):
    positions, frame_multiplicity = compression.select_frames(sample_count)
    uncompressed_count = min(sample_count // 320 + 16, ENCODER_POSITION_COUNT)
    assert (positions[:uncompressed_count] == np.arange(uncompressed_count)).all()
    assert (frame_multiplicity[:uncompressed_count] == 1).all()
    assert (np.diff(positions) > 0).all()
    assert frame_multiplicity.min() >= 1
    assert frame_multiplicity.sum() == ENCODER_POSITION_COUNT
    assert len(positions) <= uncompressed_count + 16 + 8  # one bucket and the representatives


def test_attention_sinks_represent_only_themselves(compression):
    positions, frame_multiplicity = compression.select_frames(16_000)
    multiplicity_by_position = dict(zip(positions, frame_multiplicity, strict=True))
    assert multiplicity_by_position[700] == multiplicity_by_position[1200] == 1
