"""The adaptive downmix, for arrays, files and live PCM."""

import io

import av
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from phoneprune_runtime.audio.constants import SAMPLE_RATE
from phoneprune_runtime.audio.pcm import PcmDecoder
from phoneprune_runtime.audio.reading import read_audio
from phoneprune_runtime.audio.resampling import Resampler
from tests.runtime.audio_files import encode_with_soundfile, generate_signal

SIGNAL = generate_signal(2)


def mix_file(array):
    return read_audio(encode_with_soundfile(array))


def mix_live_pcm(array):
    decoder = PcmDecoder(SAMPLE_RATE, width_bytes=2, channel_count=array.shape[1])
    resampler = Resampler()
    data = (array * 32767).astype("<i2").tobytes()
    outputs = []
    for start in range(0, len(data), 999):
        chunk = decoder.decode_chunk(data[start : start + 999])
        outputs.append(resampler.convert_array(chunk, SAMPLE_RATE))
    return np.concatenate([*outputs, resampler.flush()])


def measure_gains(mono, signal=SIGNAL):
    """Return the magnitude of the gain of `signal` in each 0.1 s of `mono`."""
    mono, signal = (samples.reshape(-1, SAMPLE_RATE // 10) for samples in (mono, signal))
    return np.abs((mono * signal).sum(axis=1)) / np.square(signal).sum(axis=1)


parametrize_mixers = pytest.mark.parametrize("mix", [read_audio, mix_file, mix_live_pcm])


@parametrize_mixers
@pytest.mark.parametrize(
    "gains",
    [
        [1, -1],
        [-0.8, 1],
        [1, -1, 1, -1],
        [1] * 9,
        [0, 0, 1],
        *np.eye(6),
        np.eye(8)[3],
        np.eye(32)[20],
    ],
    ids=lambda gains: ",".join(f"{gain:g}" for gain in gains),
)
def test_the_signal_is_preserved_for_any_channel_gains(gains, mix):
    noise = np.random.default_rng(1).normal(0, 1e-3, (len(SIGNAL), len(gains)))
    assert measure_gains(mix(np.outer(SIGNAL, gains) + noise)).min() > 0.14


@parametrize_mixers
def test_polarity_may_change_within_a_recording(mix):
    polarity = np.where(np.arange(len(SIGNAL)) // 7000 % 2, -1, 1)
    gains = measure_gains(mix(np.stack([SIGNAL, polarity * SIGNAL], axis=1)))
    assert gains.min() > 0.45 and np.median(gains) > 0.99


def test_an_inverted_signal_survives_noise_and_dc_offset():
    noise = np.stack([generate_signal(2, seed) for seed in (1, 2)], axis=1)
    gains = measure_gains(read_audio(np.outer(SIGNAL, [1, -1]) + 0.6 * noise + 0.3))
    assert gains[5:].min() > 0.6


@pytest.mark.parametrize("mix", [read_audio, mix_live_pcm])
@pytest.mark.parametrize(
    "right", [SIGNAL, 0 * SIGNAL, generate_signal(2, 1), 0.5 * np.roll(SIGNAL, 3)]
)
def test_ordinary_stereo_gives_the_mean(right, mix):
    np.testing.assert_allclose(mix(np.stack([SIGNAL, right], 1)), (SIGNAL + right) / 2, atol=1e-4)


def test_ordinary_surround_sound_keeps_the_weights_of_ffmpeg():
    channels = np.stack([generate_signal(2, seed) for seed in range(6)], axis=1)
    channels[:, 3] = 0.05 * np.sin(2 * np.pi * 50 * np.arange(len(SIGNAL)) / SAMPLE_RATE)
    data = encode_with_soundfile(channels, "FLAC")
    resampler = av.AudioResampler("flt", "mono", options={"rematrix_maxval": "1"})
    with av.open(io.BytesIO(data)) as container:
        frames = [mono for frame in container.decode() for mono in resampler.resample(frame)]
    expected = np.concatenate([frame.to_ndarray()[0] for frame in frames])
    np.testing.assert_allclose(read_audio(data), expected, atol=1e-6)


@pytest.mark.parametrize("noise_gain", [0, 1])
def test_speech_on_the_lfe_channel_is_kept(noise_gain):
    channels = noise_gain * np.stack([generate_signal(2, seed) for seed in range(1, 7)], axis=1)
    channels[:, 3] = SIGNAL
    assert measure_gains(read_audio(encode_with_soundfile(channels, "FLAC"))).min() > 0.4


@settings(max_examples=30, derandomize=True, deadline=None)
@given(
    st.integers(2, 9),
    st.sampled_from([8000, SAMPLE_RATE, 44100]),
    st.lists(st.integers(0, len(SIGNAL)), max_size=20),
    st.integers(0, 2**32),
)
def test_the_mix_does_not_depend_on_chunking(channel_count, sample_rate, boundaries, seed):
    generator = np.random.default_rng(seed)
    gains = generator.choice([-1, 0, 0, 1], (8, channel_count)).repeat(len(SIGNAL) // 8, axis=0)
    array = gains * SIGNAL[:, None] + generator.normal(0, 0.02, gains.shape)
    resampler = Resampler()
    chunks = [
        resampler.convert_array(chunk, sample_rate) for chunk in np.split(array, sorted(boundaries))
    ]
    np.testing.assert_allclose(
        np.concatenate([*chunks, resampler.flush()]), read_audio(array, sample_rate), atol=1e-6
    )
