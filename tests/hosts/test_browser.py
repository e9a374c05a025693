"""The browser runtime, its page and the `web` command."""

import json
import re
import subprocess
import sys
from contextlib import closing
from http import HTTPStatus
from http.client import HTTPConnection
from pathlib import Path

import pytest
import soundfile

from phoneprune_edge.evaluation.error_rates import count_errors
from phoneprune_edge.hosts.runner import (
    HOST_RUNNERS,
    prepare_browser,
    run_node_script,
    transcribe_in_host,
)
from phoneprune_edge.speech.bundled_data import read_sample_clips
from phoneprune_runtime import Transcriber
from phoneprune_runtime.audio.constants import SAMPLE_RATE
from phoneprune_runtime.audio.reading import read_audio
from tests.hosts.conftest import skip_unless_installed

pytestmark = [
    pytest.mark.slow,
    pytest.mark.network,
    pytest.mark.usefixtures("persistent_environments"),
]

TEST_DIRECTORY = Path(__file__).parent
CLI_COMMAND = [sys.executable, "-c", "from phoneprune_edge.cli import main; main()"]
MAX_ERROR_RATES = {"ko": 0.25, "en": 0.06}  # against the Python runtime's text


def read_server_port(server):
    for line in server.stderr:
        if match := re.search(r"http://127\.0\.0\.1:(\d+)/", line):
            return int(match[1])
    pytest.fail("the web command exited without logging its URL")


@pytest.fixture(scope="module")
def server_port(get_target_artifact, persistent_environments):
    """Run the `web` command on a native artifact, and yield its port."""
    skip_unless_installed("npm", "chromium")
    command = [*CLI_COMMAND, "web", get_target_artifact("native"), "--port", "0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        yield read_server_port(server)
        server.terminate()
    assert server.returncode == 0


def test_browser_runtime_matches_python_runtime(get_target_artifact, edge_case_utterances):
    skip_unless_installed("npm", "chromium")
    artifact = get_target_artifact("web")
    unlabeled = [(samples, None) for samples, _ in edge_case_utterances]
    result = transcribe_in_host(
        HOST_RUNNERS["chromium"], artifact, unlabeled, thread_count=1, warm_up=False
    )
    transcriber = Transcriber(artifact)
    for (samples, language), text in zip(edge_case_utterances, result.texts, strict=True):
        errors = count_errors([transcriber.transcribe(samples).text], [text], language)
        assert errors.edits[0] <= MAX_ERROR_RATES[language] * errors.lengths[0]
    assert errors.lengths[0] > 90  # the last utterance spans two windows


def test_page_transcribes_file_input_drop_and_microphone(server_port, tmp_path):
    audio_path, result_path = tmp_path / "door.wav", tmp_path / "result.json"
    soundfile.write(audio_path, read_audio(read_sample_clips()[2].audio), SAMPLE_RATE)
    run_node_script(
        TEST_DIRECTORY / "drive_page.mjs",
        browser=prepare_browser(f"http://127.0.0.1:{server_port}/"),
        audio_path=audio_path,
        screenshot_path=tmp_path / "page.png",
        result_path=result_path,
    )
    page_texts = json.loads(result_path.read_bytes())
    assert "cannot decode audio from <b>notes.txt" in page_texts["invalidDrop"]
    for step in ("fileInput", "drop", "microphone"):
        assert "window" in page_texts[step]
        assert re.search(r"Language: en\..*encoder \d+ ms", page_texts[step])


@pytest.mark.parametrize(
    ("path", "host_header", "expected_status"),
    [
        ("/artifact/manifest.json", "localhost", HTTPStatus.OK),
        ("/artifact/../__init__.py", "localhost", HTTPStatus.NOT_FOUND),
        ("/artifact/manifest.json", "elsewhere.example", HTTPStatus.FORBIDDEN),
    ],
)
def test_server_accepts_only_known_routes_and_loopback_host_headers(
    server_port, path, host_header, expected_status
):
    with closing(HTTPConnection("127.0.0.1", server_port)) as connection:
        connection.request("GET", path, headers={"Host": host_header})
        assert connection.getresponse().status == expected_status
