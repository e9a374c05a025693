"""Damaged, truncated and concatenated files, and failures while reading."""

import errno
import io
import logging
import re
import struct

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from phoneprune_runtime import InputError
from phoneprune_runtime.audio import byte_source
from phoneprune_runtime.audio.constants import SAMPLE_RATE
from phoneprune_runtime.audio.losses import MAX_WARNINGS, LossLog
from phoneprune_runtime.audio.reading import AudioStream, read_audio
from tests.runtime.audio_files import (
    FORMATS,
    SIGNAL_SECONDS,
    Pipe,
    decode_audio,
    encode_signal,
    encode_tracks,
    encode_with_soundfile,
    generate_signal,
    locate_excerpt,
)

SIGNAL = generate_signal()
parametrize_sources = pytest.mark.parametrize("source", [bytes, Pipe])
COMPRESSED_FORMATS = [name for name in FORMATS if name != "caf"]
ID3V1_TAG = b"TAG" + b"title".ljust(125, b"\0")


def generate_garbage(size, seed=0):
    return np.random.default_rng(seed).bytes(size)


def create_id3_tag(payload):
    return b"ID3\3\0\0" + bytes(len(payload) >> shift & 127 for shift in (21, 14, 7, 0)) + payload


def create_chunk(chunk_id, payload, byte_order="little"):
    return chunk_id + len(payload).to_bytes(4, byte_order) + payload + bytes(len(payload) % 2)


def parse_seconds(warning):
    return [float(number) for number in re.findall(r"(\d+\.\d+) s", warning)]


@parametrize_sources
@pytest.mark.parametrize(
    "format_name", [*FORMATS, "MP3", "OGG", "WAV", "AIFF", "W64", "RF64", "AU"]
)
def test_a_clean_file_has_no_warning(format_name, source):
    samples, warnings = decode_audio(source(encode_signal(format_name)))
    assert warnings == []
    assert len(samples) / SAMPLE_RATE == pytest.approx(SIGNAL_SECONDS, abs=0.15)


def test_an_overestimated_duration_gives_no_truncation_warning():
    vbr_data = encode_with_soundfile(np.pad(SIGNAL, (3 * SAMPLE_RATE, 0)), "MP3")
    stream = AudioStream(vbr_data.replace(b"Xing", bytes(4), 1))
    assert sum(map(len, stream)) / SAMPLE_RATE < stream.nominal_duration_seconds - 1
    assert stream.warnings == []


@pytest.mark.parametrize("format_name", ["mp3", "aac", "flac", "opus"])
@pytest.mark.parametrize("tag", [ID3V1_TAG, create_id3_tag(bytes(300))], ids=["id3v1", "id3v2"])
def test_a_trailing_tag_is_not_damage(format_name, tag):
    samples, warnings = decode_audio(encode_signal(format_name) + tag)
    np.testing.assert_array_equal(samples, read_audio(encode_signal(format_name)))
    assert warnings == []


@pytest.mark.parametrize("fill", [bytes, generate_garbage])
@pytest.mark.parametrize("format_name", [*COMPRESSED_FORMATS, "MP3", "OGG"])
def test_audio_after_overwritten_bytes_keeps_its_timestamps(format_name, fill):
    data = encode_signal(format_name)
    start, end = len(data) * 45 // 100, len(data) * 55 // 100
    samples, warnings = decode_audio(data[:start] + fill(end - start) + data[end:])
    clean_samples = read_audio(data)
    for seconds in (2, 6.5, 7, 9):
        assert locate_excerpt(samples, clean_samples, seconds) == pytest.approx(seconds, abs=0.08)
    (warning,) = warnings
    first_seconds, last_seconds = parse_seconds(warning)[:2]
    assert 3.3 < first_seconds < 5 < last_seconds < 6.5


@pytest.mark.parametrize("format_name", ["MP3", "mp3", "opus", "OGG", "mka", "flac", "ts"])
def test_inserted_bytes_do_not_delay_later_audio(format_name):
    data = encode_signal(format_name)
    middle = len(data) // 2
    samples, _ = decode_audio(data[:middle] + generate_garbage(50_000) + data[middle:])
    assert locate_excerpt(samples, read_audio(data), 8) == pytest.approx(8, abs=0.08)


def test_a_lost_first_ogg_page_does_not_shift_the_recording():
    data = bytearray(encode_signal("opus"))
    data[1000:1100] = bytes(100)
    samples, (warning,) = decode_audio(bytes(data))
    assert locate_excerpt(samples, SIGNAL, 5) == pytest.approx(5, abs=0.02)
    assert parse_seconds(warning)[:2] == pytest.approx([0, 1], abs=0.05)


@parametrize_sources
@pytest.mark.parametrize("format_name", ["MP3", "mp3-no-xing", "aac"])
@pytest.mark.parametrize("payload", [bytes(1024), generate_garbage(200_000)], ids=["zeros", "art"])
def test_concatenated_files_with_tags_are_decoded_completely(format_name, payload, source):
    second_signal = generate_signal(3, seed=1)
    if format_name in FORMATS:
        file_format, codec, options = FORMATS[format_name]
        second_data = encode_tracks(file_format, codec, [[(0, second_signal)]], options)
    else:
        second_data = encode_with_soundfile(second_signal, format_name)
    tag = create_id3_tag(payload)
    samples, warnings = decode_audio(
        source(tag + encode_signal(format_name) + ID3V1_TAG + tag + second_data)
    )
    assert locate_excerpt(samples, second_signal, 0.1) == pytest.approx(
        SIGNAL_SECONDS + 0.2, abs=0.15
    )
    assert len(samples) / SAMPLE_RATE == pytest.approx(SIGNAL_SECONDS + 3, abs=0.3)
    assert all(
        parse_seconds(line) == pytest.approx([SIGNAL_SECONDS], abs=0.15) for line in warnings
    )


@parametrize_sources
@pytest.mark.parametrize(
    "format_names",
    [("OGG", "OGG"), ("OGG", "opus"), ("opus", "ogg-flac"), ("WAV", "WAV"), ("m4a", "m4a")],
)
def test_concatenated_containers_are_decoded_in_order(format_names, source):
    parts = list(map(encode_signal, format_names))
    samples, warnings = decode_audio(source(b"".join(parts)))
    np.testing.assert_array_equal(samples, np.concatenate(list(map(read_audio, parts))))
    assert warnings == []


@pytest.mark.parametrize("format_name", ["MP3", "aac", "OGG"])
def test_zero_padding_is_skipped_with_its_position(format_name):
    samples, (warning,) = decode_audio(encode_signal(format_name) + bytes(1024))
    np.testing.assert_array_equal(samples, read_audio(encode_signal(format_name)))
    assert "1024 undecodable bytes" in warning
    assert parse_seconds(warning) == pytest.approx([SIGNAL_SECONDS], abs=0.15)


@parametrize_sources
@pytest.mark.parametrize(
    "format_name", ["WAV", "RF64", "W64", "AIFF", "AU", "caf", "flac", "MP3", "mp3", "mka"]
)
def test_a_truncated_file_reports_the_missing_seconds(format_name, source):
    data = encode_signal(format_name)
    odd_size = len(data) * 6 // 10 | 1  # ends within a sample
    samples, (warning,) = decode_audio(source(data[:odd_size]))
    position = len(samples) / SAMPLE_RATE
    assert position == pytest.approx(6, abs=0.5)
    assert parse_seconds(warning) == pytest.approx(
        [position, SIGNAL_SECONDS, SIGNAL_SECONDS - position], abs=0.15
    )


@pytest.mark.parametrize("format_name", ["aac", "opus", "OGG", "fragmented-mp4"])
def test_a_truncated_file_without_a_duration_reports_its_end(format_name):
    data = encode_signal(format_name)
    samples, (warning,) = decode_audio(data[: len(data) * 63 // 100])
    assert len(samples) / SAMPLE_RATE == pytest.approx(6, abs=1.1)
    assert parse_seconds(warning)[0] == pytest.approx(len(samples) / SAMPLE_RATE, abs=0.01)


def test_read_audio_logs_a_warning_that_starts_with_the_path(tmp_path, caplog):
    path = tmp_path / "truncated.wav"
    path.write_bytes(encode_signal("WAV")[: 44 + 2 * SAMPLE_RATE])
    assert len(read_audio(path)) == SAMPLE_RATE
    message = f"{path}: the audio ends at 1.00 s, but its header declares 10.00 s (9.00 s missing)"
    assert caplog.record_tuples == [("phoneprune_runtime.audio", logging.WARNING, message)]


@pytest.mark.parametrize(
    ("format_name", "size"), [("WAV", 44), ("flac", 8400), ("m4a", 20_000), ("mp3", 0), ("aac", 0)]
)
def test_an_undecodable_file_raises_input_error(tmp_path, format_name, size):
    path = tmp_path / f"clip.{format_name}"
    path.write_bytes(encode_signal(format_name)[:size] or generate_garbage(100_000))
    with pytest.raises(InputError, match=f"clip.{format_name} cannot be read as audio"):
        read_audio(path)


def test_garbage_in_float_samples_is_muted():
    data = encode_with_soundfile(SIGNAL, subtype="FLOAT")
    samples, (warning,) = decode_audio(data[:-128_000] + generate_garbage(64_000) + data[-64_000:])
    np.testing.assert_array_equal(samples[-15_000:], SIGNAL[-15_000:])
    assert np.abs(samples).max() < 1
    assert parse_seconds(warning)[:2] == pytest.approx([8, 9], abs=0.02)


def test_float_samples_on_an_integer_scale_raise_input_error():
    with pytest.raises(InputError, match="full scale is 1"):
        read_audio(encode_with_soundfile(SIGNAL * 32768, subtype="FLOAT"))


@settings(max_examples=40, derandomize=True, deadline=None)
@given(st.sampled_from(list(FORMATS)), st.integers(0, 2**32), st.integers(1, 2000))
def test_random_damage_gives_finite_samples_or_an_input_error(format_name, seed, size):
    data = bytearray(encode_signal(format_name)[:30_000])
    generator = np.random.default_rng(seed)
    for offset in generator.integers(0, len(data), 5):
        data[offset : offset + size] = generator.bytes(size)
    try:
        samples, warnings = decode_audio(bytes(data))
    except InputError as error:
        assert str(error).startswith("the audio ")
    else:
        assert np.isfinite(samples).all()
        assert all(warning.startswith("the audio: ") for warning in warnings)


@settings(max_examples=50, derandomize=True, deadline=None)
@given(st.lists(st.sampled_from([0, 1, 3, 100]), min_size=1, max_size=80), st.integers(1, 3))
def test_warnings_are_capped_immutable_and_account_for_every_loss(intervals, repeat_count):
    warnings, position_seconds = [], 0
    losses = LossLog("clip", warnings)
    for interval in intervals * repeat_count:
        previous_warnings = list(warnings)
        position_seconds += interval + 0.5
        losses.add_damage(position_seconds, lost_seconds=0.5)
        assert warnings[: len(previous_warnings)] == previous_warnings
    losses.flush()
    assert len(warnings) <= MAX_WARNINGS + 1
    assert sum(parse_seconds(line)[-1] for line in warnings) == 0.5 * len(intervals) * repeat_count


TRAILERS = {
    "none": b"",
    "list": create_chunk(b"LIST", b"INFO" + create_chunk(b"INAM", b"title")),
    "cover-art": create_chunk(b"id3 ", create_id3_tag(generate_garbage(9001)))
    + create_chunk(b"abcd", b"vendor"),
    "id3v1": ID3V1_TAG,
}


@parametrize_sources
@pytest.mark.parametrize("trailer", TRAILERS)
@pytest.mark.parametrize("is_riff_size_stale", [False, True])
@pytest.mark.parametrize("size", [0, 32_000, 2 * len(SIGNAL), 0x7FFFF000, 0xFFFFFFFF])
def test_a_wav_is_decoded_completely_for_any_declared_data_size(
    size, is_riff_size_stale, trailer, source
):
    data = bytearray(encode_signal("WAV") + TRAILERS[trailer])
    data[4:8] = struct.pack("<I", (size + 36) % 2**32 if is_riff_size_stale else len(data) - 8)
    data[40:44] = struct.pack("<I", size)
    samples, warnings = decode_audio(source(bytes(data)))
    np.testing.assert_array_equal(samples, read_audio(encode_signal("WAV")))
    assert warnings == []


@parametrize_sources
@pytest.mark.parametrize(
    ("format_name", "chunk_id", "offset", "size"),
    [
        ("AIFF", b"SSND", 4, struct.pack(">I", 32_008)),
        ("AIFF", b"SSND", 4, struct.pack(">I", 0)),
        ("RF64", b"ds64", 16, struct.pack("<Q", 32_000)),
        ("W64", b"data", 16, struct.pack("<Q", 32_024)),
        ("caf", b"data", 4, struct.pack(">Q", 32_004)),
        ("AU", b".snd", 8, struct.pack(">I", 32_000)),
    ],
)
def test_other_formats_are_read_past_a_stale_size(format_name, chunk_id, offset, size, source):
    data = bytearray(encode_signal(format_name))
    index = data.index(chunk_id) + offset
    data[index : index + len(size)] = size
    samples, warnings = decode_audio(source(bytes(data)))
    np.testing.assert_array_equal(samples, read_audio(encode_signal(format_name)))
    assert warnings == []


def test_a_pipe_longer_than_its_history_is_decoded_completely(monkeypatch):
    monkeypatch.setattr(byte_source, "_PIPE_HISTORY_BYTES", 150_000)
    for format_name in ("WAV", "ogg-flac"):
        samples, warnings = decode_audio(Pipe(2 * encode_signal(format_name)))
        assert (len(samples), warnings) == (2 * len(SIGNAL), [])


def test_a_title_in_cp1252_does_not_make_a_wav_unreadable():
    title = create_chunk(b"LIST", b"INFO" + create_chunk(b"INAM", "Café\0".encode("cp1252")))
    data = encode_signal("WAV")
    assert len(read_audio(data[:36] + title + data[36:])) == len(SIGNAL)


@pytest.mark.parametrize("is_seekable", [False, True])
@pytest.mark.parametrize("format_name", ["WAV", "flac", "mp3", "aac", "m4a", "opus"])
@pytest.mark.parametrize("error_type", [KeyboardInterrupt, MemoryError, OSError])
def test_an_exception_from_read_reaches_the_caller(error_type, format_name, is_seekable):
    data, error = encode_signal(format_name), error_type()

    class FailingFile(io.BytesIO):
        def seekable(self):
            return is_seekable

        def read(self, count):
            if self.tell() <= len(data) * 0.8 < self.tell() + count:
                raise error
            return super().read(count)

    with pytest.raises(error_type) as exception_info:
        read_audio(FailingFile(data))
    assert exception_info.value is error


def test_an_interrupt_on_entry_to_a_callback_reaches_the_caller(monkeypatch):
    def raise_interrupt(self, offset, whence):
        raise KeyboardInterrupt

    monkeypatch.setattr(byte_source.ByteView, "seek", raise_interrupt)
    with pytest.raises(KeyboardInterrupt):
        read_audio(encode_signal("m4a"))


def test_a_temporary_file_failure_raises_os_error_with_its_cause(monkeypatch):
    class FullFile(io.BytesIO):
        def write(self, _):
            raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(byte_source, "TemporaryFile", lambda **_: FullFile())
    with pytest.raises(OSError, match="temporary file: No space left on device"):
        read_audio(Pipe(encode_signal("m4a")))
