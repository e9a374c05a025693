"""The speech and text that ship in the package."""

from pathlib import Path

from phoneprune_edge.speech.clips import Clip
from phoneprune_edge.speech.corpus import read_corpora

_DATA_DIRECTORY = Path(__file__).parent / "data"

SAMPLES_DIRECTORY = _DATA_DIRECTORY / "samples"
# Model-labelled word start times in seconds, by sample stem: the times at which whisper-base's
# cross-attention enters each word, plus that model's word offset.
WORD_STARTS_PATH = SAMPLES_DIRECTORY / "word_starts.json"
FOREIGN_SPEECH_DIRECTORY = _DATA_DIRECTORY / "foreign"  # calibrates language detection
CONVERSATIONAL_SPEECH_DIRECTORY = _DATA_DIRECTORY / "conversational"
SENTENCES_PATH = _DATA_DIRECTORY / "sentences.txt"  # the text of the built-in calibration speech


def read_sample_clips() -> list[Clip]:
    """Return a few clips of synthetic English, with which an export can be checked offline."""
    return read_corpora([SAMPLES_DIRECTORY])


def read_conversational_clips() -> list[Clip]:
    """Return about 200 short clips of synthetic conversational English, without alignments."""
    return read_corpora([CONVERSATIONAL_SPEECH_DIRECTORY])
