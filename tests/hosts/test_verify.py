"""The `verify` workflow, in each real host."""

import json

import pytest

from phoneprune_edge import VerificationError, verify_artifact
from phoneprune_edge.evaluation.error_rates import count_errors
from phoneprune_edge.hosts import HOST_TARGETS
from phoneprune_edge.hosts.runner import HOST_RUNNERS, transcribe_in_host
from phoneprune_edge.reporting.text import format_verification
from phoneprune_edge.speech.bundled_data import read_sample_clips
from phoneprune_edge.speech.corpus import read_corpora
from phoneprune_runtime import InputError
from tests.hosts.conftest import skip_unless_installed
from tests.tiny_models import write_manifest

pytestmark = [
    pytest.mark.slow,
    pytest.mark.network,
    pytest.mark.usefixtures("persistent_environments"),
]

HOST_TARGET_PAIRS = [
    (host, target)
    for host, targets in HOST_TARGETS.items()
    for target in targets
    if target != "native"
]
REQUIRED_EXECUTABLES = {
    "chromium": ["npm", "chromium"],
    "transformers.js": ["npm"],
    "transformers.js-chromium": ["npm", "chromium"],
}


@pytest.fixture(scope="module")
def two_clip_corpus(real_speech, tmp_path_factory):
    clips = read_corpora([real_speech / "calibration" / "en"])[::56]
    entries = [{"audio": str(clip.audio), "text": clip.text, "language": "en"} for clip in clips]
    return write_manifest(tmp_path_factory.mktemp("speech"), entries)


@pytest.mark.parametrize(("host", "target"), HOST_TARGET_PAIRS)
def test_host_agrees_with_source_model(get_target_artifact, two_clip_corpus, host, target):
    skip_unless_installed(*REQUIRED_EXECUTABLES.get(host, []))
    (result,) = verify_artifact(get_target_artifact(target), [two_clip_corpus], host=host).languages
    assert result.clips == 2
    assert result.disagreement.value < 0.15
    assert result.error.value < 0.2


def test_verify_rejects_wrong_source_host_or_language(tiny_artifact, clip):
    source = "openai/whisper-tiny"
    with pytest.raises(InputError, match="give it as --source"):
        verify_artifact(tiny_artifact, clip.audio)
    with pytest.raises(InputError, match="which python runs"):
        verify_artifact(tiny_artifact, clip.audio, host="sherpa-onnx")
    with pytest.raises(InputError, match="has no ko clips"):
        verify_artifact(tiny_artifact, clip.audio.parent, source=source, languages=["ko"])
    with pytest.raises(VerificationError, match="in en the host's text disagrees"):
        verify_artifact(tiny_artifact, clip.audio, source=source)


def test_optimum_detects_language_and_keeps_task_token(get_target_artifact, clip, samples):
    artifact = get_target_artifact("optimum")
    result = transcribe_in_host(
        HOST_RUNNERS["optimum"], artifact, [(samples, None)], thread_count=1, warm_up=False
    )
    assert count_errors([clip.text], result.texts, "en").edits[0] <= 1
    # Only a model that was really pruned fails without the task token, so check the setting.
    generation_config = json.loads((artifact / "generation_config.json").read_bytes())
    assert generation_config["task"] == "transcribe"


def test_verify_degrades_a_quarter_of_the_clips_on_request(get_target_artifact, tmp_path):
    rows = [{"audio": str(c.audio), "text": c.text, "language": "en"} for c in read_sample_clips()]
    speech = write_manifest(tmp_path, rows[:4])
    report = verify_artifact(get_target_artifact("native"), speech, degrade=True)
    (result,) = report.languages
    assert (result.clips, result.degraded_clips) == (4, 1)
    assert "Degraded clips: 1." in format_verification(report)
