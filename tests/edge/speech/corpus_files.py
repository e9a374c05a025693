"""Helpers that write corpora and slice their audio."""

from phoneprune_edge.speech.corpus import read_corpora
from phoneprune_runtime.audio.constants import SAMPLE_RATE
from phoneprune_runtime.audio.reading import read_audio
from tests.tiny_models import write_manifest

RECORDING_SECONDS = 12.6  # of the `recording` fixture


def write_files(directory, texts_by_name):
    for name, text in texts_by_name.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_text(text, encoding="utf-8")
    return directory


def read_segment_rows(recording, *rows):
    """Write a NeMo manifest whose `rows` all refer to `recording`, and return its clips."""
    defaults = {"audio_filepath": recording.name, "lang": "en", "text": "a"}
    return read_corpora([write_manifest(recording.parent, [defaults | row for row in rows])])


def slice_audio(path, start_seconds, end_seconds):
    return read_audio(path)[round(start_seconds * SAMPLE_RATE) : round(end_seconds * SAMPLE_RATE)]
