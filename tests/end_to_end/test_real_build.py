"""A whole build of whisper-tiny on real speech. It needs PHONEPRUNE_SPEECH."""

import numpy as np
import pytest

from phoneprune_edge import build_artifact
from phoneprune_edge.conversion import parity
from phoneprune_edge.planning import divergence
from phoneprune_edge.speech.corpus import read_corpora
from phoneprune_edge.speech.manifests import write_manifest
from phoneprune_runtime import Transcriber
from tests.end_to_end.metrics import compute_absolute_timestamp_errors, compute_error_rate

MAX_SIZE_BYTES = 20 * 2**20


@pytest.mark.network
def test_a_budget_of_half_the_size_still_transcribes_other_speakers(
    real_speech, tmp_path, monkeypatch
):
    # Five minutes of speech and fewer probe clips keep this build to about three minutes.
    root = real_speech / "calibration"
    write_manifest(read_corpora([root / "en-aligned"])[::3], tmp_path / "calibration.jsonl")
    monkeypatch.setattr(parity, "PROBE_CLIP_COUNT", 2)
    monkeypatch.setattr(divergence, "_MERGING_EXAMPLE_COUNT", 3)
    report = build_artifact(
        "openai/whisper-tiny",
        tmp_path / "out",
        calibration=tmp_path / "calibration.jsonl",
        max_size=MAX_SIZE_BYTES,
        max_loss=0.5,
        triplets=16,
    )
    assert report.export.size_bytes <= MAX_SIZE_BYTES < 0.55 * report.check.dense_size_bytes
    assert report.check.languages[0].origin == "other speakers"
    transcriber, clips = Transcriber(tmp_path / "out"), read_corpora([root / "en"])[::3]
    hypotheses = [transcriber.transcribe(clip.audio).text for clip in clips]
    assert compute_error_rate(clips, hypotheses) < 0.13
    aligned_clips = read_corpora([root / "en-aligned"])[::24]
    assert np.median(compute_absolute_timestamp_errors(transcriber, aligned_clips)) < 0.06
    korean = [transcriber.transcribe(clip.audio) for clip in read_corpora([root / "ko"])[::25]]
    assert sum(not result.text and bool(result.warnings) for result in korean) >= 0.8 * len(korean)
