"""Synthesize the packaged clips that calibrate language detection, with Kokoro-82M (Apache-2.0).

Each row of their manifest gives a `text`, the eSpeak NG `phonemizer` for it and a Kokoro `voice`.
It needs `espeak-ng`, and VOICES: the `voices` directory of the npm package kokoro-js.
"""

import json
import re
import subprocess
from pathlib import Path

import click
import numpy as np
import soundfile
from huggingface_hub import hf_hub_download

from benchmarks.command import run_benchmark
from phoneprune_edge.common.progress import track_progress
from phoneprune_edge.speech.bundled_data import FOREIGN_SPEECH_DIRECTORY
from phoneprune_runtime.inference.sessions import onnxruntime

_REPOSITORY = "onnx-community/Kokoro-82M-v1.0-ONNX"
_SAMPLE_RATE = 24_000
_STYLE_SIZE = 256
_PEAK_AMPLITUDE = 0.8
_COMPRESSION_LEVEL = 0.96  # about 16 kbit/s
# Kokoro writes affricates as one symbol.
_AFFRICATES = {"tʃ": "ʧ", "dʒ": "ʤ", "tɕ": "ʨ", "dʑ": "ʥ", "ts": "ʦ"}


def phonemize_text(text: str, phonemizer: str) -> str:
    """Return `text` in Kokoro's IPA symbols. `phonemizer` names an eSpeak NG voice."""
    command = ["espeak-ng", "-q", "--ipa", "-v", phonemizer, text]
    lines = subprocess.run(command, capture_output=True, check=True, text=True).stdout.splitlines()
    phonemes = ", ".join(map(str.strip, lines)) + ("?" if text.endswith("?") else ".")
    return re.sub("|".join(_AFFRICATES), lambda match: _AFFRICATES[match[0]], phonemes)


@click.command(help=__doc__)
@click.argument("voices", type=Path)
def main(voices: Path) -> None:
    session = onnxruntime.InferenceSession(hf_hub_download(_REPOSITORY, "onnx/model.onnx"))
    tokenizer = json.loads(Path(hf_hub_download(_REPOSITORY, "tokenizer.json")).read_bytes())
    symbol_ids = tokenizer["model"]["vocab"]
    lines = (FOREIGN_SPEECH_DIRECTORY / "manifest.jsonl").read_text("utf-8").splitlines()
    for row in map(json.loads, track_progress(lines, "Synthesizing")):
        symbols = phonemize_text(row["text"], row["phonemizer"])
        token_ids = [symbol_ids[symbol] for symbol in symbols if symbol in symbol_ids]
        styles = np.fromfile(voices / f"{row['voice']}.bin", np.float32).reshape(-1, 1, _STYLE_SIZE)
        inputs = {
            "input_ids": np.array([[0, *token_ids, 0]]),
            "style": styles[len(token_ids)],
            "speed": np.ones(1, np.float32),
        }
        samples = session.run(None, inputs)[0].ravel()
        soundfile.write(
            FOREIGN_SPEECH_DIRECTORY / row["audio"],
            _PEAK_AMPLITUDE * samples / np.abs(samples).max(),
            _SAMPLE_RATE,
            format="OGG",
            subtype="OPUS",
            compression_level=_COMPRESSION_LEVEL,
        )


if __name__ == "__main__":
    run_benchmark(main)
