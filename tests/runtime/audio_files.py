"""Synthetic recordings in many containers, and helpers that decode them."""

import io
from fractions import Fraction
from functools import cache

import av
import numpy as np
import soundfile

from phoneprune_runtime.audio.constants import SAMPLE_RATE
from phoneprune_runtime.audio.reading import AudioStream

SIGNAL_SECONDS = 10
# Container format, codec and muxer options.
FORMATS = {
    "mp3": ("mp3", "libmp3lame", {}),
    "mp3-no-xing": ("mp3", "libmp3lame", {"write_xing": "0", "id3v2_version": "0"}),
    "aac": ("adts", "aac", {}),
    "m4a": ("ipod", "aac", {}),
    "fragmented-mp4": ("mp4", "aac", {"movflags": "empty_moov", "frag_duration": "500000"}),
    "flac": ("flac", "flac", {}),
    "opus": ("ogg", "libopus", {}),
    "ogg-flac": ("ogg", "flac", {}),
    "mka": ("matroska", "aac", {"cluster_time_limit": "500"}),
    "ts": ("mpegts", "mp2", {}),
    "caf": ("caf", "pcm_s16be", {}),
}


class Pipe:
    """A file object that cannot seek, and returns short reads."""

    def __init__(self, data):
        self._file = io.BytesIO(data)

    def read(self, count):
        max_count = 3 if self._file.tell() < 10 else 4096  # splits the format's signature
        return self._file.read(min(count, max_count))


def generate_signal(seconds=SIGNAL_SECONDS, seed=0):
    """Return low-pass noise: lossy codecs preserve it, and it correlates only with itself."""
    noise = np.random.default_rng(seed).standard_normal(int(seconds * SAMPLE_RATE))
    return np.convolve(noise, np.hanning(8) / 20, "same").astype(np.float32)


def encode_with_soundfile(samples, file_format="WAV", rate=SAMPLE_RATE, **options):
    soundfile.write(file := io.BytesIO(), samples, rate, format=file_format, **options)
    return file.getvalue()


def encode_tracks(file_format, codec, tracks, options=None, video_seconds=0, default_index=None):
    """Mux audio tracks, each a list of (start in seconds, samples), with an optional video."""
    with av.open(file := io.BytesIO(), "w", file_format, options=options or {}) as container:
        video_codec = "flv" if file_format == "flv" else "mpeg4"
        video = container.add_stream(video_codec, 5, width=32, height=32) if video_seconds else None
        streams = [container.add_stream(codec, SAMPLE_RATE, layout="mono") for _ in tracks]
        if default_index is not None:
            streams[default_index].disposition = av.stream.Disposition.default
        container.start_encoding()
        packets = []
        if video:
            for _ in range(video_seconds * 5):
                packets += video.encode(av.VideoFrame(32, 32, "yuv420p"))
            packets += video.encode()
        for stream, track in zip(streams, tracks, strict=True):
            for start, samples in track:
                for offset in range(0, len(samples), 1024):
                    block = samples[None, offset : offset + 1024]
                    frame = av.AudioFrame.from_ndarray(block, "flt", "mono")
                    frame.sample_rate, frame.time_base = SAMPLE_RATE, Fraction(1, SAMPLE_RATE)
                    frame.pts = round(start * SAMPLE_RATE) + offset
                    packets += stream.encode(frame)
            packets += stream.encode()
        container.mux(sorted(packets, key=lambda packet: packet.pts * float(packet.time_base)))
    return file.getvalue()


@cache
def encode_signal(format_name):
    """Return `generate_signal()` in a format of FORMATS, or in one of libsndfile's."""
    if format_name not in FORMATS:
        return encode_with_soundfile(generate_signal(), format_name)
    file_format, codec, options = FORMATS[format_name]
    return encode_tracks(file_format, codec, [[(0, generate_signal())]], options)


def decode_audio(audio, track=None):
    """Return the samples and the warnings."""
    stream = AudioStream(audio, track=track)
    return np.concatenate([np.empty(0, np.float32), *stream]), stream.warnings


def locate_excerpt(samples, signal, seconds):
    """Return the time in `samples` of the 0.25 s of `signal` that start at `seconds`."""
    excerpt = signal[int(seconds * SAMPLE_RATE) :][: SAMPLE_RATE // 4]
    size = 1 << len(samples).bit_length()
    spectrum = np.fft.rfft(samples, size) * np.fft.rfft(excerpt, size).conj()
    correlation = np.fft.irfft(spectrum) / (excerpt @ excerpt)
    assert correlation.max() > 0.6, f"the signal at {seconds} s is missing"
    return correlation.argmax() / SAMPLE_RATE
