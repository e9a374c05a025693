from dataclasses import replace

import pytest

from benchmarks.candidates import make_peer_entry, make_release_entry
from benchmarks.compare import select_peers
from benchmarks.harness import Candidate, measure_candidates
from benchmarks.peers import PEERS
from phoneprune_edge.evaluation.error_rates import count_errors
from phoneprune_edge.hosts.worker import JobResult
from phoneprune_runtime import InputError

_MOCK_RUNTIME = """
from types import SimpleNamespace

class Transcriber:
    def __init__(self, directory, threads):
        self.threads = threads

    def transcribe(self, samples, language):
        return SimpleNamespace(text=f"released {language} {self.threads}")
"""


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"language": "ko"}, "only the language en, got ko"),
        ({"duration": 65}, "0.1 to 64 s, got one of 65.00 s"),
    ],
)
def test_moonshine_rejects_unsupported_clips_and_is_skipped_by_default(clip, changes, message):
    assert PEERS["moonshine"] in select_peers([], [clip])
    clips = [replace(clip, **changes)]
    assert PEERS["moonshine"] not in select_peers([], clips)
    with pytest.raises(InputError, match=message):
        select_peers(["moonshine"], clips)


@pytest.mark.slow
@pytest.mark.network
def test_moonshine_transcribes_english(clip):
    candidate = make_peer_entry(PEERS["moonshine"], "unused").candidate
    (measurement,) = measure_candidates(
        [candidate], [clip], round_count=1, thread_count=1, warm_up_load=False
    )
    assert count_errors([clip.text], measurement.hypotheses, "en").compute_rate().value < 0.2


def test_release_runs_with_the_runtime_of_its_source_tree(clip, tmp_path):
    package_directory = tmp_path / "runtime" / "phoneprune_runtime"
    package_directory.mkdir(parents=True)
    (package_directory / "__init__.py").write_text(_MOCK_RUNTIME)
    (tmp_path / "manifest.json").write_text('{"source": "openai/whisper-base"}')
    candidate = make_release_entry(f"{tmp_path}:{tmp_path}").candidate
    (measurement,) = measure_candidates([candidate], [clip], round_count=1, thread_count=3)
    assert measurement.hypotheses == ["released en 3"]


@pytest.mark.parametrize(
    ("argument", "message"), [("tree", "DIR:ARTIFACT"), ("tree:artifact", "does not exist")]
)
def test_invalid_release_is_rejected(argument, message):
    with pytest.raises(InputError, match=message):
        make_release_entry(argument)


def test_first_load_is_excluded_from_measurements(clip, tmp_path):
    costs = iter([100, 1])

    def run_host(job):
        cost = next(costs)
        JobResult(["text"], [cost], "mock", cost, cost).write(job.result_path)

    candidate = Candidate("mock", tmp_path, run_host)
    (measurement,) = measure_candidates([candidate], [clip], round_count=1, thread_count=1)
    assert (measurement.load_seconds, measurement.peak_memory_bytes) == (1, 1)
    assert measurement.latency_ms.mean == 1000
