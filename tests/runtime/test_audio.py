"""Reading intact audio from paths, pipes, file objects, arrays and raw PCM."""

import io
import os
import threading

import av
import numpy as np
import pytest
import soundfile
from hypothesis import given
from hypothesis import strategies as st

from phoneprune_runtime import InputError
from phoneprune_runtime.audio.constants import SAMPLE_RATE
from phoneprune_runtime.audio.pcm import PcmDecoder
from phoneprune_runtime.audio.reading import read_audio
from tests.runtime.audio_files import Pipe, encode_tracks, encode_with_soundfile


def generate_tone(sample_rate):
    """Return 1 s of a 440 Hz sine wave."""
    return 0.5 * np.sin(2 * np.pi * 440 * np.arange(sample_rate) / sample_rate)


def encode_tone():
    return encode_with_soundfile(generate_tone(SAMPLE_RATE))


def assert_is_tone(samples):
    """Compare with the tone at 16 kHz, except for the resampler's transients at both ends."""
    np.testing.assert_allclose(samples[50:-50], generate_tone(SAMPLE_RATE)[50:-50], atol=1e-3)


@pytest.mark.parametrize("file_format", ["WAV", "WAVEX"])
@pytest.mark.parametrize("subtype", ["PCM_16", "PCM_24", "PCM_32", "FLOAT"])
def test_stereo_wav_of_any_bit_depth_gives_the_same_samples(tmp_path, file_format, subtype):
    path = tmp_path / "tone.wav"
    stereo = np.stack([generate_tone(44100)] * 2, axis=1)
    soundfile.write(path, stereo, 44100, subtype, format=file_format)
    samples = read_audio(path)
    assert len(samples) == SAMPLE_RATE
    assert_is_tone(samples)


@pytest.mark.parametrize("codec", ["pcm_u8", "pcm_s64le", "pcm_f64le"])
def test_rare_sample_types_are_scaled_to_full_scale(codec):
    samples = generate_tone(SAMPLE_RATE).astype(np.float32)
    data = encode_tracks("wav", codec, [[(0, samples)]])
    np.testing.assert_allclose(read_audio(data), samples, atol=0.01)


@pytest.mark.parametrize("file_name", ["http:a.wav", "닭 1%d.WAV", "concat:a|b"])
def test_a_file_name_is_not_parsed_as_a_url_or_pattern(tmp_path, monkeypatch, file_name):
    monkeypatch.chdir(tmp_path)
    soundfile.write(tmp_path / file_name, generate_tone(8000), 8000, format="WAV")
    assert len(read_audio(file_name)) == SAMPLE_RATE


def test_the_sample_rate_may_change_within_a_file(tmp_path):
    path = tmp_path / "concatenated.mp3"
    with path.open("wb") as file:
        for sample_rate in (16000, 44100):
            samples = np.tile(generate_tone(sample_rate), 3)
            file.write(encode_with_soundfile(samples, "MP3", sample_rate))
    assert len(read_audio(path)) / SAMPLE_RATE == pytest.approx(6, abs=0.4)


def test_a_named_pipe_is_read_to_its_end(tmp_path):
    pipe_path = tmp_path / "pipe"
    os.mkfifo(pipe_path)
    threading.Thread(target=pipe_path.write_bytes, args=[encode_tone()]).start()
    assert len(read_audio(pipe_path)) == SAMPLE_RATE


@pytest.mark.parametrize(
    ("content", "expected_message"),
    [(None, "does not exist"), (b"", "is empty"), (b"words, not sound\n" * 99, "as audio")],
    ids=["missing", "empty", "text"],
)
def test_an_unreadable_file_is_named_with_the_cause(tmp_path, content, expected_message):
    path = tmp_path / "clip.wav"
    if content is not None:
        path.write_bytes(content)
    with pytest.raises(InputError, match=f"clip.wav.*{expected_message}"):
        read_audio(path)


@pytest.mark.parametrize(
    ("array", "expected_message"),
    [
        (np.zeros(9, np.int64), "array's dtype must be .* got int64"),
        (np.zeros((9, 2, 2)), "array must have 1 or 2 axes"),
        (np.array([0, np.nan]), "array has a peak amplitude of nan"),
        (np.full(9, 9000.0), "array has a peak amplitude of 9000"),
    ],
)
def test_an_array_of_invalid_dtype_shape_or_scale_is_rejected(array, expected_message):
    with pytest.raises(InputError, match=expected_message):
        read_audio(array)


@pytest.mark.parametrize(
    "array",
    [
        generate_tone(44100),
        (generate_tone(44100) * 2**15).astype(">i2"),
        np.stack([2 * generate_tone(44100), np.zeros(44100)]),
        np.stack([generate_tone(44100) * 2**31] * 2, axis=1).astype(np.int32),
    ],
    ids=["float64", "big-endian int16", "channels first", "int32, channels last"],
)
def test_an_array_is_downmixed_scaled_and_resampled(array):
    assert_is_tone(read_audio(array, 44100))


@pytest.mark.parametrize("declared_size", [0, 0xFFFFFFFF])
@pytest.mark.parametrize("source", [bytes, io.BytesIO, Pipe])
def test_a_wav_of_unknown_size_is_read_to_its_end(declared_size, source):
    data = bytearray(encode_tone())
    data[4:8] = data[40:44] = declared_size.to_bytes(4, "little")  # the RIFF and data sizes
    assert len(read_audio(source(data))) == SAMPLE_RATE


def test_a_file_object_is_read_from_its_current_offset_and_left_open():
    prefix = b"unrelated data"
    file = io.BytesIO(prefix + encode_tone())
    file.seek(len(prefix))
    assert len(read_audio(file)) == SAMPLE_RATE
    assert not file.closed


def test_an_mp4_with_a_trailing_index_is_read_from_a_pipe():
    file, generator = io.BytesIO(), np.random.default_rng(0)
    with av.open(file, "w", "mp4") as container:
        video_stream = container.add_stream("mpeg4", 5)
        audio_stream = container.add_stream("aac", 8000, layout="mono")
        for _ in range(10):  # noise does not compress, so the index is far from the start
            noise = generator.integers(0, 255, (480, 640, 3), np.uint8)
            container.mux(video_stream.encode(av.VideoFrame.from_ndarray(noise, format="rgb24")))
        samples = np.tile(generate_tone(8000), (1, 2)).astype(np.float32)
        frame = av.AudioFrame.from_ndarray(samples, "flt", "mono")
        frame.sample_rate = 8000
        container.mux([*video_stream.encode(), *audio_stream.encode(frame), *audio_stream.encode()])
    assert len(read_audio(Pipe(file.getvalue()))) / SAMPLE_RATE == pytest.approx(2, abs=0.2)


def test_a_playlist_opens_no_other_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "private.wav").write_bytes(encode_tone())
    with pytest.raises(InputError, match="as audio"):
        read_audio(b"ffconcat version 1.0\nfile private.wav\n")


@given(st.integers(1, 4), st.integers(1, 50))
def test_pcm_decoding_does_not_depend_on_chunk_boundaries(width_bytes, chunk_size):
    values = np.arange(-60, 60) * 256 ** (width_bytes - 1)
    is_signed = width_bytes > 1
    if not is_signed:
        values += 128
    data = b"".join(
        value.to_bytes(width_bytes, "little", signed=is_signed) for value in values.tolist()
    )
    decoder = PcmDecoder(SAMPLE_RATE, width_bytes, channel_count=2)
    chunks = [data[start : start + chunk_size] for start in range(0, len(data), chunk_size)]
    array = np.concatenate([decoder.decode_chunk(chunk) for chunk in chunks])
    np.testing.assert_allclose(read_audio(array), (np.arange(-60, 60, 2) + 0.5) / 128)
