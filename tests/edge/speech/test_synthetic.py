"""The built-in calibration corpus and its cache, with a stub voice."""

import hashlib
import re
from collections import defaultdict

import numpy as np
import pytest

from phoneprune_edge.phonetics.alignment import read_alignment
from phoneprune_edge.phonetics.contrasts import list_triphones, load_contrast_tables
from phoneprune_edge.speech import synthetic
from phoneprune_edge.speech.bundled_data import SENTENCES_PATH
from phoneprune_edge.speech.clips import read_clip
from phoneprune_edge.speech.piper import Voice, get_phones
from phoneprune_edge.speech.synthetic import load_synthetic_clips
from phoneprune_runtime import InputError
from phoneprune_runtime.audio.constants import SAMPLE_RATE

SENTENCES = SENTENCES_PATH.read_text(encoding="utf-8").splitlines()[:6]


class StubSession:
    """Emulates a Piper graph: a tone with one frame of 64 samples for each input ID."""

    def __init__(self):
        self.run_count = 0

    def run(self, _output_names, inputs):
        self.run_count += 1
        frame_counts = np.ones(inputs["input"].shape, np.float32)
        return np.sin(np.arange(64 * frame_counts.size, dtype=np.float32) / 10), frame_counts


@pytest.fixture
def session(tmp_path, monkeypatch):
    """Synthesize only `SENTENCES`, into an empty cache, with a stub session."""
    stub = StubSession()
    voice = Voice(stub, defaultdict(lambda: [0]), sample_rate=22_050)
    (tmp_path / "sentences.txt").write_text("\n".join(SENTENCES), encoding="utf-8")
    monkeypatch.setattr(synthetic, "SENTENCES_PATH", tmp_path / "sentences.txt")
    monkeypatch.setattr(synthetic, "load_voice", lambda _name: voice)
    monkeypatch.setenv("PHONEPRUNE_CACHE", str(tmp_path / "cache"))
    return stub


def split_words(text):
    return re.findall(r"[a-z']+", text.lower())


def read_files(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir()}


def test_every_sentence_has_audio_transcript_and_alignment(session):
    clips = load_synthetic_clips()
    for sentence in SENTENCES:
        assert sum(sentence in clip.text for clip in clips) == 1
    for clip in clips:
        samples, words = read_clip(clip), read_alignment(clip.alignment)
        assert clip.language == "en" and clip.speaker.startswith("en_")
        assert 0.09 < np.abs(samples).max() < 1
        assert [word.label for word in words] == split_words(clip.text)
        assert words[-1].end <= len(samples) / SAMPLE_RATE
        for word in words:
            assert [phone.label for phone in word.phones] == get_phones(word.label)


def test_synthesis_is_deterministic(session, tmp_path, monkeypatch):
    first_directory = load_synthetic_clips()[0].audio.parent
    monkeypatch.setenv("PHONEPRUNE_CACHE", str(tmp_path / "other-cache"))
    second_directory = load_synthetic_clips()[0].audio.parent
    assert first_directory != second_directory
    assert read_files(first_directory) == read_files(second_directory)


def test_cache_is_keyed_by_the_sentences_and_reused(session, tmp_path):
    clips = load_synthetic_clips()
    digest = hashlib.sha256(synthetic.SENTENCES_PATH.read_bytes()).hexdigest()
    assert list((tmp_path / "cache").iterdir()) == [tmp_path / "cache" / f"speech-2-{digest[:12]}"]
    assert load_synthetic_clips() == clips
    assert session.run_count == len(clips)

    synthetic.SENTENCES_PATH.write_text(SENTENCES[0], encoding="utf-8")
    assert [clip.text for clip in load_synthetic_clips()] == SENTENCES[:1]


@pytest.mark.parametrize("damage", ["truncated audio", "missing alignment"])
def test_cache_with_a_damaged_file_is_regenerated(session, damage):
    clips = load_synthetic_clips()
    expected_files = read_files(clips[0].audio.parent)
    if damage == "truncated audio":
        clips[0].audio.write_bytes(clips[0].audio.read_bytes()[:100])
    else:
        clips[0].alignment.unlink()
    assert load_synthetic_clips() == clips
    assert read_files(clips[0].audio.parent) == expected_files


def test_cache_with_a_damaged_header_is_rejected_with_a_remedy(session):
    directory = load_synthetic_clips()[0].audio.parent
    (directory / "speech.json").write_text("{")
    with pytest.raises(InputError, match=f"{directory.name} is damaged.*delete the directory"):
        load_synthetic_clips()


def test_sentences_are_in_the_lexicon_and_cover_every_contrast():
    vocabulary = set(split_words(SENTENCES_PATH.read_text(encoding="utf-8")))
    pronunciations = [get_phones(word) for word in vocabulary]
    assert all(pronunciations)
    triphones = [triphone for phones in pronunciations for triphone in list_triphones(phones)]
    table = load_contrast_tables()["en"]
    for contrast in table.contrasts:
        for pattern in (contrast.target, contrast.reference, contrast.distractor):
            match_count = sum(table.matches_pattern(pattern, triphone) for triphone in triphones)
            assert match_count >= 8, (contrast.name, pattern)
