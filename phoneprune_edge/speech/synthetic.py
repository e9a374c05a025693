"""Synthesize and cache the built-in English calibration corpus."""

import hashlib
from pathlib import Path

import numpy as np
import soundfile

from phoneprune_edge.common.progress import track_progress
from phoneprune_edge.common.staging import stage_directory
from phoneprune_edge.phonetics.alignment import write_alignment
from phoneprune_edge.speech.augmentation import augment_audio
from phoneprune_edge.speech.bundled_data import SENTENCES_PATH
from phoneprune_edge.speech.clips import Clip
from phoneprune_edge.speech.corpus import MANIFEST_NAME, read_corpora
from phoneprune_edge.speech.manifests import write_manifest
from phoneprune_edge.speech.piper import load_voice, synthesize_speech
from phoneprune_runtime.artifact.directories import DirectoryFormat, list_entries
from phoneprune_runtime.audio.constants import SAMPLE_RATE
from phoneprune_runtime.errors import InputError
from phoneprune_runtime.inference.sessions import onnxruntime
from phoneprune_runtime.process import get_cache_directory

# The version is part of the cache key: increment it whenever the generated audio changes.
_CACHE_FORMAT = DirectoryFormat("calibration speech", "speech.json", version=2)
_VOICE_PROBABILITIES = {
    "en_US-ljspeech-medium": 0.42,
    "en_US-john-medium": 0.42,
    "en_GB-cori-high": 0.16,  # slow to run
}
_MAX_SENTENCES_PER_CLIP = 3


def load_synthetic_clips() -> list[Clip]:
    """Return the bundled sentences in Piper voices, with alignments.

    The corpus is synthesized if its cache directory is missing or fails its checksums.
    """
    digest = hashlib.sha256(SENTENCES_PATH.read_bytes()).hexdigest()[:12]
    directory = get_cache_directory() / f"speech-{_CACHE_FORMAT.version}-{digest}"
    try:
        _CACHE_FORMAT.read_header(directory)
    except InputError:
        _require_regenerable(directory)
        with stage_directory(directory, _CACHE_FORMAT) as staging:
            sentences = SENTENCES_PATH.read_text(encoding="utf-8").splitlines()
            _synthesize_corpus(sentences, staging.output_directory)
            _CACHE_FORMAT.write_header(staging.output_directory, {})
    return read_corpora([directory])


def _require_regenerable(directory: Path) -> None:
    """Raise before `stage_directory` does, whose advice to choose another path is wrong here."""
    if directory.is_dir() and set(list_entries(directory)) - _CACHE_FORMAT.get_owned_files(
        directory
    ):
        raise InputError(
            f"the speech cache {directory} is damaged, and contains files that no valid "
            f"{_CACHE_FORMAT.header_name} lists: delete the directory to regenerate it"
        )


def _synthesize_corpus(sentences: list[str], directory: Path) -> None:
    rng = np.random.default_rng(0)
    onnxruntime.set_seed(0)  # the voices sample noise inside their graphs
    voices = {name: load_voice(name) for name in _VOICE_PROBABILITIES}
    texts = _group_sentences(sentences, rng)
    clips = []
    for index, text in enumerate(track_progress(texts, "Synthesizing speech")):
        voice_name = str(rng.choice(list(voices), p=list(_VOICE_PROBABILITIES.values())))
        speed, pitch = rng.uniform(0.85, 1.2), rng.uniform(0.85, 1.15)
        samples, words = synthesize_speech(voices[voice_name], text, speed, pitch)
        trailing_silence_samples = int(rng.uniform(0, 0.6) * SAMPLE_RATE)
        samples = np.pad(samples, (0, trailing_silence_samples))
        audio_path = directory / f"{index:03}.flac"
        soundfile.write(audio_path, augment_audio(samples, rng), SAMPLE_RATE)
        write_alignment(words, len(samples) / SAMPLE_RATE, audio_path.with_suffix(".TextGrid"))
        clips.append(Clip(Path(audio_path.name), "en", text, speaker=voice_name))
    write_manifest(clips, directory / MANIFEST_NAME)


def _group_sentences(sentences: list[str], rng: np.random.Generator) -> list[str]:
    """Shuffle `sentences`, and join them into texts of random length."""
    remaining = list(rng.permutation(sentences))
    texts = []
    while remaining:
        sentence_count = rng.integers(1, _MAX_SENTENCES_PER_CLIP + 1)
        texts.append(" ".join(remaining[:sentence_count]))
        remaining = remaining[sentence_count:]
    return texts
