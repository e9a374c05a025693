"""Simulated telephone lines and lossy codecs."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from phoneprune_edge.speech.transmission import simulate_codec, simulate_telephone
from phoneprune_runtime.audio.constants import SAMPLE_RATE

SIMULATIONS = [simulate_telephone, simulate_codec]


def compute_band_energy(samples, low_hz, high_hz):
    """Return the fraction of the energy that is between two frequencies."""
    energies = np.abs(np.fft.rfft(samples)) ** 2
    frequencies_hz = np.fft.rfftfreq(len(samples), 1 / SAMPLE_RATE)
    return energies[(low_hz < frequencies_hz) & (frequencies_hz < high_hz)].sum() / energies.sum()


def compute_envelope(samples):
    return samples.reshape(-1, 320).std(axis=1)


@pytest.mark.parametrize("simulate", SIMULATIONS)
@settings(max_examples=15)
@given(
    sample_count=st.integers(SAMPLE_RATE // 10, 6000),
    level=st.sampled_from([0, 1e-6, 0.1, 30]),
    seed=st.integers(0, 99),
)
def test_the_result_is_reproducible_and_keeps_the_sample_count(simulate, sample_count, level, seed):
    samples = level * np.random.default_rng(0).standard_normal(sample_count, np.float32)
    original = samples.copy()
    result, repeated = (simulate(samples, np.random.default_rng(seed)) for _ in range(2))
    assert (result.shape, result.dtype) == (samples.shape, np.float32)
    assert np.abs(result).max() < 1.5
    np.testing.assert_array_equal(result, repeated)
    np.testing.assert_array_equal(samples, original)


@pytest.mark.parametrize("simulate", SIMULATIONS)
def test_speech_is_distorted_but_keeps_its_timing(simulate, samples):
    speech = samples[: 2 * SAMPLE_RATE]
    for seed in range(6):
        result = simulate(speech, np.random.default_rng(seed))
        assert np.corrcoef(result, speech)[0, 1] < 0.999
        assert np.corrcoef(compute_envelope(result), compute_envelope(speech))[0, 1] > 0.9


def test_a_telephone_line_removes_low_and_high_frequencies():
    noise = np.random.default_rng(0).standard_normal(SAMPLE_RATE, np.float32)
    for seed in range(6):
        result = simulate_telephone(noise, np.random.default_rng(seed))
        assert compute_band_energy(result, 4100, 8000) < 1e-4
        assert compute_band_energy(result, 0, 50) < 0.5 * compute_band_energy(result, 1000, 1050)
