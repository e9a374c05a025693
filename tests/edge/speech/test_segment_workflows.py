"""Calibration, validation, export and alignment use only the span of a segment."""

import json
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import soundfile

from phoneprune_edge import align_speech
from phoneprune_edge.calibration import data
from phoneprune_edge.conversion.parity import read_probe_clips
from phoneprune_edge.evaluation.held_out import hold_out_speakers, load_validation_sets
from phoneprune_edge.phonetics.alignment import write_alignment
from phoneprune_edge.speech.bundled_data import read_sample_clips
from phoneprune_edge.speech.clips import Clip, read_clip, remove_overlapping
from phoneprune_edge.speech.corpus import read_corpora
from phoneprune_edge.speech.language_detection import detect_languages
from phoneprune_edge.speech.utterances import read_utterances
from phoneprune_runtime.audio.constants import SAMPLE_RATE
from phoneprune_runtime.languages import UNDETERMINED
from tests.edge.speech.corpus_files import RECORDING_SECONDS, read_segment_rows, slice_audio
from tests.tiny_models import make_aligned_words, write_manifest


def test_calibration_decodes_each_recording_once(recording, decoded_paths, monkeypatch):
    monkeypatch.setattr(data, "_MIN_MINUTES", 0)
    paths = [recording.with_name(f"{index}.wav") for index in range(8)]
    for path in paths:
        path.write_bytes(recording.read_bytes())
    clips = [Clip(path, "en", offset=3 * i, duration=3) for path in paths for i in range(4)]
    utterances = data.load_speech(clips)["en"]
    assert [utterance.duration_seconds for utterance in utterances] == [3] * 32
    assert sorted(decoded_paths) == paths


def test_every_consumer_reads_only_the_segment(recording):
    write_alignment(make_aligned_words(24), RECORDING_SECONDS, recording.with_suffix(".TextGrid"))
    (clip,) = read_segment_rows(recording, {"offset": 2, "duration": 1.5})
    (utterance,) = read_utterances(clip)
    assert utterance.is_whole_clip
    assert [(w.label, w.start) for w in utterance.words] == [("spy", 0), ("pie", 0.5), ("buy", 1)]
    detection_inputs = []

    def transcribe(samples):
        detection_inputs.append(samples)
        return SimpleNamespace(text="a", language="en")

    detect_languages([replace(clip, language=UNDETERMINED)], SimpleNamespace(transcribe=transcribe))
    validation_samples = load_validation_sets([clip])["en"].samples[0].audio
    parity_samples = read_probe_clips([clip], ["en"])[0].samples
    for samples in (utterance.samples, validation_samples, parity_samples, detection_inputs[0]):
        np.testing.assert_array_equal(samples, slice_audio(recording, 2, 3.5))


def test_validation_excludes_only_the_spans_that_it_overlaps(recording, monkeypatch):
    monkeypatch.setattr(data, "_MIN_MINUTES", 0)
    clips = [Clip(recording, "en", "a", offset=3 * i, duration=3) for i in range(4)]
    validation = [Clip(recording, "en", "a", offset=3, duration=4)]
    speech, _ = data.split_speech(data.CalibrationClips(clips, is_synthetic=False), validation)
    assert sorted(utterance.start_seconds for utterance in speech["en"]) == [0, 9]
    assert remove_overlapping(clips, [Clip(recording, "en")]) == []


def test_speakers_are_held_out_by_the_duration_of_their_segments(recording):
    long_clip = Clip(recording, "en", speaker="long", duration=11)
    short_clip = Clip(recording, "en", speaker="short", offset=11, duration=1.5)
    assert hold_out_speakers([long_clip, short_clip]) == [short_clip]


def test_align_preserves_segments_and_splits(tmp_path):
    sources = read_sample_clips()[:2]
    waveforms = [read_clip(clip) for clip in sources]
    soundfile.write(tmp_path / "talk.flac", np.concatenate(waveforms), SAMPLE_RATE)
    boundary, end = np.cumsum([len(waveform) / SAMPLE_RATE for waveform in waveforms])
    segments = [
        {"text": sources[0].text, "start": 0, "end": boundary, "split": "test"},
        {"text": sources[1].text, "start": boundary, "end": end, "split": "train"},
    ]
    rows = [{"audio": "talk.flac", "language": "English"} | segment for segment in segments]
    output_directory = tmp_path / "alignments"
    corpus = write_manifest(tmp_path, rows)
    report = align_speech(corpus, output_directory, languages=["auto"], model="never/opened")
    assert report.aligned == {"en": 2}
    lines = (output_directory / "manifest.jsonl").read_text().splitlines()
    assert len({json.loads(line)["alignment"] for line in lines}) == 2
    (clip,) = read_corpora([output_directory])
    (utterance,) = read_utterances(clip)
    assert len(utterance.samples) == len(waveforms[1])
    assert len(utterance.words) == len(sources[1].text.split())
    assert 0 <= utterance.words[0].start < 0.5
