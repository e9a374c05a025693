"""The `serve` command under the operating system's limits on descriptors, memory and files."""

import subprocess
import sys
from contextlib import contextmanager

import numpy as np
import psutil
import pytest
from wyoming.audio import AudioChunk, AudioStop
from wyoming.info import Describe

from tests.runtime.serving_support import (
    ARTIFACT,
    AUDIO_EVENTS,
    encode_upload,
    encode_wav,
    read_response,
    receive_event,
    run_server_process,
    wait_until,
)

pytestmark = [pytest.mark.slow, pytest.mark.skipif(sys.platform != "linux", reason="needs prlimit")]

LARGE_AUDIO_EVENTS = [AudioChunk(16000, 2, 1, bytes(1_500_000)), AudioStop()]


@contextmanager
def lower_soft_limit(process, resource, limit):
    soft_limit, hard_limit = process.rlimit(resource)
    process.rlimit(resource, (limit, hard_limit))
    yield
    process.rlimit(resource, (soft_limit, hard_limit))


def assert_unavailable(server, audio, code):
    status, body = server.post_audio(audio)
    assert (status, body["error"]["code"]) == (503, code)
    assert receive_event(server.send_events(*LARGE_AUDIO_EVENTS)).data["code"] == code


def test_connections_above_the_descriptor_limit_are_evicted(tmp_path):
    log_path = tmp_path / "log"
    with run_server_process(ARTIFACT, log_path, "--threads=1") as (server, process):
        process.rlimit(psutil.RLIMIT_NOFILE, (128, 128))
        audio = encode_wav(np.zeros(600_000))  # needs a descriptor for its temporary file
        for _ in range(16):
            server.connect(server.http_port, encode_upload(audio)[:-9])
        for port in (server.http_port, server.wyoming_port) * 300:
            server.connect(port)
        assert receive_event(server.send_events(*AUDIO_EVENTS)).type == "transcript"
        assert server.post_audio(audio)[0] == 200
    log = log_path.read_text()
    assert "503 overloaded" in log and "cannot accept" not in log and log.count("\n") < 120


def test_temporary_file_failure_is_reported_and_recovered_from(tmp_path, monkeypatch):
    directory = tmp_path / "spool"
    directory.mkdir()
    monkeypatch.setenv("TMPDIR", str(directory))
    audio = encode_wav(np.zeros(750_000))
    with run_server_process(ARTIFACT, tmp_path / "log", "--threads=1") as (server, process):
        for size in (10_000, 1_200_000):  # as a disk that fills during or after the rollover
            with lower_soft_limit(process, psutil.RLIMIT_FSIZE, size):
                assert_unavailable(server, audio, "storage_unavailable")
        assert server.post_audio(audio)[0] == 200
        moved_directory = directory.rename(tmp_path / "moved")
        assert_unavailable(server, audio, "storage_unavailable")
        moved_directory.rename(directory)
        assert server.post_audio(audio)[0] == 200


def test_allocation_failure_is_reported_and_recovered_from(tmp_path, monkeypatch):
    monkeypatch.setenv("MALLOC_ARENA_MAX", "1")  # a thread's own heap is reserved in advance
    audio = encode_wav(np.random.default_rng(0).uniform(-0.5, 0.5, 30 * 16000))
    options = "--no-vad", "--temperature=0"
    log_path = tmp_path / "log"
    with run_server_process(ARTIFACT, log_path, "--threads=1", *options) as (server, process):
        with lower_soft_limit(process, psutil.RLIMIT_AS, process.memory_info().vms + 4_000_000):
            status, body = server.post_audio(audio)
            assert (status, body["error"]["code"]) == (503, "out_of_memory")
            assert server.post_audio(encode_wav(np.zeros(1600)))[0] == 200
        assert len(log_path.read_text().splitlines()) == 3
        assert server.post_audio(audio)[0] == 200


def test_termination_closes_idle_connections_and_finishes_requests(tmp_path):
    upload = encode_upload(encode_wav(np.zeros(1600)))
    with run_server_process(ARTIFACT, tmp_path / "log", "--threads=1") as (server, process):
        idle_http_client = server.connect(server.http_port)
        idle_wyoming_client = server.send_events(Describe())
        assert receive_event(idle_wyoming_client).type == "info"
        uploading_client = server.connect(server.http_port, upload[:-9])
        assert server.post_audio(b"")[0] == 400  # the earlier connections have been read by now
        process.terminate()
        assert idle_http_client.recv(1) == idle_wyoming_client.recv(1) == b""
        uploading_client.sendall(upload[-9:])
        assert read_response(uploading_client)[0] == 200
        wait_until(lambda: process.status() == psutil.STATUS_ZOMBIE)


ENGINE_SCRIPT = """
import resource, sys, numpy, psutil
from phoneprune_runtime import Transcriber

engine, samples = Transcriber(sys.argv[1], 1).engine, numpy.zeros(480_000, numpy.float32)
original = resource.getrlimit(resource.RLIMIT_AS)
resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + 10**6, original[1]))
try:
    engine.encode([samples], True)
except MemoryError as error:
    print("MemoryError from", type(error.__cause__).__module__)
resource.setrlimit(resource.RLIMIT_AS, original)
engine.encode([samples], True)
peak_bytes = psutil.Process().memory_info().vms
engine.release_memory()
print(peak_bytes - psutil.Process().memory_info().vms)
"""


def test_engine_raises_memory_error_and_releases_its_arenas():
    command = [sys.executable, "-c", ENGINE_SCRIPT, ARTIFACT]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.stderr == ""
    failure, released_bytes = result.stdout.splitlines()
    assert failure.startswith("MemoryError from onnxruntime") and int(released_bytes) > 10**7
