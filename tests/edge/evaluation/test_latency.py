"""How clips that need fallback decoding count in the measured latency."""

from types import SimpleNamespace

import pytest

from phoneprune_edge.evaluation.latency import measure_latency


class StubTranscriber:
    def transcribe(self, retry_count, _language):
        """Take a number of retries in place of the audio. A clip takes 2 s, and a retry 8 s."""
        timings = {"encoder": 1, "decoder": 1 + 8 * retry_count}
        return SimpleNamespace(retries=retry_count, timings=timings)


def test_latency_includes_retried_clips_by_default():
    (latency,) = measure_latency([(0, "en"), (1, "en")], [StubTranscriber()])
    assert (latency.total, latency.retried, latency.includes_retried) == (6000, 1, True)


@pytest.mark.parametrize(
    ("retry_counts", "expected_ms", "includes_retried"),
    [([0, 1], 2000, False), ([1], 10_000, True)],
)
def test_retried_clips_can_be_excluded_unless_all_were_retried(
    retry_counts, expected_ms, includes_retried
):
    clips = [(retry_count, "en") for retry_count in retry_counts]
    (latency,) = measure_latency(clips, [StubTranscriber()], include_retried=False)
    assert (latency.total, latency.includes_retried) == (expected_ms, includes_retried)
