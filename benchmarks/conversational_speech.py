"""Synthesize the packaged conversational English clips with the Piper voices.

It reads the `text` of each row of their manifest, and rewrites the other columns and the audio: one
Opus file for each voice, in which each clip is a segment.
"""

import json
from collections import defaultdict
from pathlib import Path

import av
import click
import numpy as np

from benchmarks.command import run_benchmark
from phoneprune_edge.common.progress import track_progress
from phoneprune_edge.speech.bundled_data import CONVERSATIONAL_SPEECH_DIRECTORY
from phoneprune_edge.speech.corpus import MANIFEST_NAME
from phoneprune_edge.speech.piper import load_voice, synthesize_speech
from phoneprune_runtime.audio.constants import SAMPLE_RATE, Samples
from phoneprune_runtime.inference.sessions import onnxruntime

_VOICE_PROBABILITIES = {
    "en_US-ljspeech-medium": 0.44,
    "en_US-john-medium": 0.48,
    "en_GB-cori-high": 0.08,  # slow to run
}
_BITS_PER_SECOND = 11_000
_SAMPLES_PER_MILLISECOND = SAMPLE_RATE // 1000


def add_silence(samples: Samples, rng: np.random.Generator) -> Samples:
    """Pad both ends at random, to a whole number of milliseconds."""
    leading_count, trailing_count = (rng.uniform(0.02, 0.25, 2) * SAMPLE_RATE).astype(int)
    padded = np.pad(samples, (leading_count, trailing_count))
    return padded[: len(padded) - len(padded) % _SAMPLES_PER_MILLISECOND]


def write_opus(samples: Samples, path: Path) -> None:
    with av.open(path, "w") as container:
        options = {"b": str(_BITS_PER_SECOND), "frame_duration": "60", "cutoff": "8000"}
        stream = container.add_stream("libopus", SAMPLE_RATE, options, layout="mono")
        frame = av.AudioFrame.from_ndarray(samples[None], "flt", "mono")
        frame.sample_rate = SAMPLE_RATE
        container.mux([*stream.encode(frame), *stream.encode(None)])


@click.command(help=__doc__)
def main() -> None:
    rng = np.random.default_rng(0)
    onnxruntime.set_seed(0)  # the voices sample noise inside their graphs
    voices = {name: load_voice(name) for name in _VOICE_PROBABILITIES}
    manifest_path = CONVERSATIONAL_SPEECH_DIRECTORY / MANIFEST_NAME
    texts = [json.loads(line)["text"] for line in manifest_path.read_text("utf-8").splitlines()]
    segments, lines = defaultdict(list), []
    for text in track_progress(texts, "Synthesizing"):
        name = str(rng.choice(list(voices), p=list(_VOICE_PROBABILITIES.values())))
        speed, pitch = rng.uniform(0.9, 1.25), rng.uniform(0.85, 1.15)
        samples, _ = synthesize_speech(voices[name], text, speed, pitch)
        samples = add_silence(samples * (rng.uniform(0.3, 0.9) / np.abs(samples).max()), rng)
        row = {
            "audio": f"{name}.opus",
            "offset": sum(map(len, segments[name])) / SAMPLE_RATE,
            "duration": len(samples) / SAMPLE_RATE,
            "language": "en",
            "speaker": name,
            "text": text,
        }
        lines.append(f"{json.dumps(row)}\n")
        segments[name].append(samples)
    for name, clips in segments.items():
        write_opus(np.concatenate(clips), CONVERSATIONAL_SPEECH_DIRECTORY / f"{name}.opus")
    manifest_path.write_text("".join(lines), "utf-8")


if __name__ == "__main__":
    run_benchmark(main)
