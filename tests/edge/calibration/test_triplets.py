"""Selecting triplets from aligned speech by contrast table."""

from collections import Counter
from pathlib import Path

import numpy as np

from phoneprune_edge.calibration.triplets import sample_random_triplets, select_triplets
from phoneprune_edge.phonetics.contrasts import load_contrast_tables
from phoneprune_edge.speech.clips import Clip
from phoneprune_edge.speech.utterances import Utterance
from tests.tiny_models import make_aligned_words

TABLES = load_contrast_tables()


def make_utterances(*speakers):
    clips = [Clip(Path(speaker), "en", speaker=speaker) for speaker in speakers]
    return [Utterance(clip, np.zeros(1), words=make_aligned_words(21)) for clip in clips]


def test_triplets_cycle_through_contrasts_and_prefer_minimal_pairs():
    triplets, scarce_contrasts = select_triplets({"en": make_utterances("a", "b")}, TABLES, 4)
    assert [
        (t.target.word.label, t.reference.word.label, t.distractor.word.label) for t in triplets
    ] == [
        ("latter", "tie", "ladder"),
        ("ladder", "die", "latter"),
        ("spy", "pie", "buy"),
        ("latter", "tie", "ladder"),
    ]
    assert [triplet.is_minimal_pair for triplet in triplets] == [True, True, False, True]
    assert {triplets[index].target.utterance.clip.speaker for index in (0, 3)} == {"a", "b"}
    assert "en: dark l" in scarce_contrasts and "en: flapped t" not in scarce_contrasts


def test_languages_are_balanced_and_random_triplets_ignore_the_contrasts():
    speech = {"en": make_utterances("a"), "xx": make_utterances("b")}
    tables = {"en": TABLES["en"], "xx": TABLES["en"]}
    contrast_triplets, _ = select_triplets(speech, tables, 12)
    control_triplets = sample_random_triplets(speech, tables, 12)
    for triplets in (contrast_triplets, control_triplets):
        assert Counter(t.target.utterance.clip.speaker for t in triplets) == {"a": 6, "b": 6}
    assert {triplet.target.phone.label for triplet in control_triplets} - {"T", "D", "P"}
