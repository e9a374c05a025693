"""The tables of an artifact's report."""

from dataclasses import replace

import pytest

from phoneprune_edge import inspect_artifact
from phoneprune_edge.reporting.sections import build_validation_sections
from phoneprune_edge.results.validation import StageLatency
from tests.compatibility.outputs import FORMAT_1


@pytest.mark.parametrize(
    ("includes_retried", "treatment"), [(True, "included"), (False, "excluded")]
)
def test_the_latency_note_says_whether_retried_clips_count(includes_retried, treatment):
    artifact = inspect_artifact(FORMAT_1 / "artifact")
    latency = StageLatency(1000, 5000, 6000, retried=1, includes_retried=includes_retried)
    validation = replace(artifact.check, built_ms=latency)
    _, latency_section = build_validation_sections(validation, artifact.size_bytes)
    assert f"Retried clips, {treatment}: 4 in dense, 1 in built." in latency_section.notes[0]


def test_the_error_notes_count_degraded_clips_if_there_are_any():
    validation = inspect_artifact(FORMAT_1 / "artifact").check
    assert "degraded" not in " ".join(build_validation_sections(validation, 1)[0].notes)
    languages = [replace(result, degraded_clips=3) for result in validation.languages]
    notes = build_validation_sections(replace(validation, languages=languages), 1)[0].notes
    assert "3 of them degraded" in notes[1]
