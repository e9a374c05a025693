"""`align_speech`, and the division of a long transcript among utterances."""

from dataclasses import replace

import numpy as np
import pytest
import soundfile
from hypothesis import given
from hypothesis import strategies as st

from benchmarks.alignment import compute_boundary_errors, measure_junction_errors
from phoneprune_edge import InputError, align_speech
from phoneprune_edge.phonetics.alignment import read_alignment
from phoneprune_edge.phonetics.g2p import Pronunciation, run_g2p
from phoneprune_edge.speech.bundled_data import read_sample_clips
from phoneprune_edge.speech.corpus import read_corpora
from phoneprune_edge.speech.forced_alignment import partition_words
from phoneprune_runtime.audio import read_audio
from phoneprune_runtime.audio.constants import SAMPLE_RATE
from tests.tiny_models import write_manifest

UNUSED_MODEL = "never/opened"


@given(st.lists(st.lists(st.text("abc", min_size=1), max_size=6), min_size=1, max_size=5))
def test_words_go_to_the_utterances_whose_hypotheses_have_them(word_lists):
    hypotheses = [[Pronunciation(word, tuple(word)) for word in words] for words in word_lists]
    transcript = [word for hypothesis in hypotheses for word in hypothesis]
    assert partition_words(transcript, hypotheses) == hypotheses


@pytest.mark.parametrize("has_transcript", [True, False])
def test_a_long_recording_gets_one_textgrid(base_artifact, tmp_path, has_transcript):
    clips = read_sample_clips() * 2
    parts = [np.pad(read_audio(clip.audio), 8000) for clip in clips]
    soundfile.write(tmp_path / "talk.flac", np.concatenate(parts), SAMPLE_RATE)
    if has_transcript:
        (tmp_path / "talk.txt").write_text(" ".join(clip.text for clip in clips))
    report = align_speech(tmp_path, tmp_path / "out", model=base_artifact)
    assert (report.aligned, report.transcribed) == ({"en": 1}, 0 if has_transcript else 1)
    words = read_alignment(tmp_path / "out" / "talk.TextGrid")
    boundaries = np.cumsum([0, *map(len, parts)]) / SAMPLE_RATE
    word_counts, _ = np.histogram([(word.start + word.end) / 2 for word in words], boundaries)
    expected = [len(run_g2p(clip.text, "en")) for clip in clips]
    assert boundaries[-1] > 60
    assert np.abs(word_counts - expected).max() <= (0 if has_transcript else 2)


@pytest.mark.slow
def test_equal_stems_get_distinct_names_and_an_unalignable_clip_is_reported(
    clip, samples, tmp_path
):
    rows = []
    for name, audio in {"a/x.wav": samples, "b/x.wav": samples, "b/y.wav": samples[:200]}.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        soundfile.write(tmp_path / name, audio, SAMPLE_RATE)
        rows.append({"audio": name, "text": clip.text, "language": "en"})
    report = align_speech(write_manifest(tmp_path, rows), tmp_path / "out", model=UNUSED_MODEL)
    assert len(list((tmp_path / "out").glob("*x.wav.TextGrid"))) == 2
    assert report.unaligned == [str(tmp_path / "b/y.wav")]
    with pytest.raises(InputError, match=r"y\.wav has no speech, or too much text"):
        align_speech(write_manifest(tmp_path, rows[2:]), tmp_path / "other", model=UNUSED_MODEL)


@pytest.mark.slow
def test_an_edited_textgrid_is_not_overwritten(clip, tmp_path):
    for _ in range(2):  # an unedited output is replaced
        align_speech(clip.audio.parent, tmp_path / "out", model=UNUSED_MODEL)
    path = tmp_path / "out" / f"{clip.audio.stem}.TextGrid"
    edited_text = path.read_text().replace("letter", "LETTER")
    path.write_text(edited_text)
    with pytest.raises(InputError, match=f"{path.name}.*choose a new"):
        align_speech(clip.audio.parent, tmp_path / "out", model=UNUSED_MODEL)
    assert path.read_text() == edited_text
    assert replace(clip, alignment=path) in read_corpora([tmp_path / "out"])


def test_english_phone_boundaries_match_the_reference(real_speech, tmp_path):
    clips = read_corpora([real_speech / "calibration" / "en-aligned"])[::3]
    rows = [{"audio": str(clip.audio), "text": clip.text, "language": "en"} for clip in clips]
    align_speech(write_manifest(tmp_path, rows), tmp_path / "out", model=UNUSED_MODEL)
    assert np.mean(compute_boundary_errors(clips, tmp_path / "out") <= 0.04) > 0.85


@pytest.mark.parametrize("language", ["ko", "ja"])
def test_junctions_of_concatenated_clips_fall_between_the_right_words(
    real_speech, base_artifact, tmp_path, language
):
    clips = read_corpora([real_speech / "calibration" / language])[:90]
    errors = measure_junction_errors(clips, str(base_artifact), tmp_path)
    assert np.mean(errors.aligned_seconds <= 0.1) > 0.85
    assert np.mean(errors.uniform_seconds <= 0.1) < 0.5
