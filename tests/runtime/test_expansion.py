"""The expansion of packed weights, in memory and through the cache."""

import os
import shutil
import signal
import stat
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from filelock import FileLock
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays

from phoneprune_runtime import InputError, Transcriber
from phoneprune_runtime.artifact.manifest import read_manifest, write_manifest
from phoneprune_runtime.inference import engine, expansion_cache
from phoneprune_runtime.inference.expansion import expand_weights
from tests.compatibility.outputs import compute_artifact_outputs
from tests.runtime.packed_artifacts import (
    UNPACKED_ARTIFACT,
    WEIGHTS,
    make_record,
    write_packed_artifact,
)

BYTES = np.arange(8, dtype=np.uint8)
LOAD_SCRIPT = """
import sys
from phoneprune_runtime import Transcriber
from phoneprune_runtime.inference import expansion_cache
{setup}
Transcriber(sys.argv[1], 1)
"""
KILL_AFTER_FIRST_TENSOR = """
import os, signal
iterate_tensors = expansion_cache.iterate_tensors
def iterate_until_killed(*arguments):
    yield next(iterate_tensors(*arguments))
    os.kill(os.getpid(), signal.SIGKILL)
expansion_cache.iterate_tensors = iterate_until_killed
"""


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("PHONEPRUNE_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache/weights"


@pytest.fixture
def artifact(tmp_path):
    return write_packed_artifact(tmp_path / "packed")


@pytest.fixture(scope="module")
def expected_outputs():
    return compute_artifact_outputs(UNPACKED_ARTIFACT)


@pytest.fixture
def expansions(monkeypatch):
    """Records "cache" or "memory" for each expansion."""
    calls = []

    def record_calls(module, name, label):
        function = getattr(module, name)
        monkeypatch.setattr(module, name, lambda *a: calls.append(label) or function(*a))

    record_calls(expansion_cache, "iterate_tensors", "cache")
    record_calls(engine, "expand_weights", "memory")
    return calls


def list_cached_files(cache):
    return sorted(cache.rglob("*.bin"))


def cache_weights(directory):
    size_bytes = read_manifest(directory).expanded_size_bytes
    return expansion_cache.get_cached_weights(directory / "weights.gz", size_bytes)


def start_loading(directory, setup=""):
    return subprocess.Popen([sys.executable, "-c", LOAD_SCRIPT.format(setup=setup), directory])


@given(
    st.lists(
        st.tuples(
            st.integers(0, 70),
            arrays(st.sampled_from(["u1", "i1", "i4", "f4"]), array_shapes(min_dims=0, min_side=0)),
        ),
        max_size=4,
    )
)
def test_outputs_are_copied_to_their_offsets_between_zeros(tmp_path_factory, gaps_and_arrays):
    expected, records = b"", []
    for gap_bytes, array in gaps_and_arrays:
        records.append(make_record({len(expected) + gap_bytes: array}))
        expected += bytes(gap_bytes) + array.tobytes()
    expected += bytes(3)
    directory = tmp_path_factory.mktemp("packed")
    directory = write_packed_artifact(directory, b"".join(reversed(records)), len(expected))
    assert expand_weights(directory / "weights.gz", len(expected)) == expected
    assert cache_weights(directory).read_bytes()[: len(expected)] == expected


def test_only_the_first_load_expands(artifact, cache, expansions, expected_outputs, tmp_path):
    files = {path: path.stat().st_mtime_ns for path in [artifact, *artifact.iterdir()]}
    copy = shutil.copytree(artifact, tmp_path / "copy")
    for directory in (artifact, artifact, copy):
        assert compute_artifact_outputs(directory) == expected_outputs
    assert expansions == ["cache"]
    assert {path: path.stat().st_mtime_ns for path in [artifact, *artifact.iterdir()]} == files
    (path,) = list_cached_files(cache)
    modes = [stat.S_IMODE(entry.stat().st_mode) for entry in (cache, path.parent, path)]
    assert modes == [0o700, 0o700, 0o600]


def test_artifact_overwritten_in_place_gets_its_own_entry(artifact, tmp_path):
    for index, values in enumerate([BYTES, BYTES[::-1], BYTES]):
        other = write_packed_artifact(tmp_path / str(index), make_record({0: values}))
        shutil.copytree(other, artifact, dirs_exist_ok=True)
        os.utime(artifact / "weights.gz", (0, 0))
        assert cache_weights(artifact).read_bytes().startswith(values.tobytes())


def test_artifact_replaced_during_expansion_is_not_cached(artifact, cache, tmp_path, monkeypatch):
    other = write_packed_artifact(tmp_path / "other", make_record({0: BYTES}))

    def iterate_replaced_tensors(path, size_bytes, iterate=expansion_cache.iterate_tensors):
        shutil.copy(other / "weights.gz", path)
        return iterate(path, size_bytes)

    monkeypatch.setattr(expansion_cache, "iterate_tensors", iterate_replaced_tensors)
    assert cache_weights(artifact) is None
    assert not list_cached_files(cache)


def test_hash_is_computed_once_for_each_copy(artifact, tmp_path, monkeypatch):
    monkeypatch.setattr(expansion_cache, "_MAX_MARKER_COUNT", 2)
    for index in range(8):
        copy = shutil.copytree(artifact, tmp_path / str(index))
        path = cache_weights(copy)
        assert len(list(path.parent.glob("source-*"))) <= 3
    monkeypatch.delattr(expansion_cache, "_compute_sha256")
    assert cache_weights(copy) == path


@pytest.mark.parametrize("corruption", ["delete", "truncate", "flip bit", "zero", "directory"])
def test_corrupt_entry_is_rewritten(artifact, expansions, expected_outputs, corruption):
    path = cache_weights(artifact)
    original = path.read_bytes()
    path.unlink()
    if corruption == "truncate":
        path.write_bytes(original[:-5000])
    elif corruption == "flip bit":
        path.write_bytes(original[:5000] + bytes([original[5000] ^ 1]) + original[5001:])
    elif corruption == "zero":
        path.write_bytes(bytes(len(original)))
    elif corruption == "directory":
        path.mkdir()
    assert compute_artifact_outputs(artifact) == expected_outputs
    assert expansions == ["cache", "cache"]
    assert path.read_bytes() == original


def test_concurrent_threads_expand_once(artifact, expansions, expected_outputs):
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(compute_artifact_outputs, [artifact] * 4)) == [expected_outputs] * 4
    assert expansions == ["cache"]


@pytest.mark.slow
def test_concurrent_processes_recover_from_a_killed_writer(artifact, cache):
    assert start_loading(artifact, KILL_AFTER_FIRST_TENSOR).wait() == -signal.SIGKILL
    assert [path.name for path in list_cached_files(cache)] == ["partial.bin"]
    processes = [start_loading(artifact) for _ in range(3)]
    assert [process.wait() for process in processes] == [0, 0, 0]
    (path,) = list_cached_files(cache)
    assert path.read_bytes().startswith(WEIGHTS)


def test_lock_timeout_falls_back_to_memory(artifact, cache, expansions, monkeypatch):
    monkeypatch.setattr(expansion_cache, "_LOCK_TIMEOUT_SECONDS", 0)
    with FileLock(cache / "writer.lock"):
        Transcriber(artifact)
    assert expansions == ["memory"]


def test_failed_write_falls_back_to_memory(artifact, cache, expansions, expected_outputs):
    resource = pytest.importorskip("resource")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (len(WEIGHTS) // 2, limits[1]))  # like a full disk
    try:
        outputs = compute_artifact_outputs(artifact)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert outputs == expected_outputs
    assert expansions == ["cache", "memory"]
    assert not list_cached_files(cache)


@pytest.mark.parametrize("home", ["unwritable", "unknown", "artifact"])
def test_unusable_home_falls_back_to_memory(
    artifact, expansions, expected_outputs, tmp_path, monkeypatch, home
):
    for name in ("PHONEPRUNE_CACHE", "XDG_CACHE_HOME", "HOME"):
        monkeypatch.delenv(name, raising=False)
    if home == "unknown":
        monkeypatch.setattr("pwd.getpwuid", {}.__getitem__)
    else:  # even the superuser cannot create a directory under a regular file
        path = artifact if home == "artifact" else UNPACKED_ARTIFACT / "tokens.bin"
        monkeypatch.setenv("HOME", str(path))
    monkeypatch.chdir(tmp_path)
    paths = set(tmp_path.rglob("*"))
    assert compute_artifact_outputs(artifact) == expected_outputs
    assert expansions == ["memory"]
    assert set(tmp_path.rglob("*")) == paths


def test_read_only_cache_serves_its_entries(artifact, expansions, monkeypatch):
    def deny_access(*_, **__):
        raise PermissionError

    cache_weights(artifact)
    for name in ("utime", "mkdir", "replace", "open"):
        monkeypatch.setattr(os, name, deny_access)
    Transcriber(artifact)
    assert expansions == ["cache"]


@pytest.mark.parametrize("name", ["relative", "캐시 directory", os.fsdecode(b"\xff"), "link"])
def test_any_cache_path_works(artifact, expansions, tmp_path, monkeypatch, name):
    (tmp_path / "link").symlink_to(tmp_path)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PHONEPRUNE_CACHE", name)
    Transcriber(artifact)
    assert expansions == ["cache"]


def test_least_recently_used_entries_are_evicted(cache, tmp_path, monkeypatch):
    monkeypatch.setattr(expansion_cache, "_MAX_CACHE_BYTES", int(2.5 * len(WEIGHTS)))
    first, second, third = (
        write_packed_artifact(tmp_path / str(offset), make_record({offset: BYTES}))
        for offset in range(3)
    )
    for seconds, directory in enumerate([first, second]):
        os.utime(cache_weights(directory).parent, (seconds, seconds))
    expected = [cache_weights(first), cache_weights(third)]
    assert list_cached_files(cache) == sorted(expected)
    monkeypatch.setattr(expansion_cache, "_MAX_CACHE_BYTES", 1)
    assert [cache_weights(second)] == list_cached_files(cache)


def test_eviction_does_not_affect_a_loaded_artifact(artifact, samples, tmp_path, monkeypatch):
    transcriber, path = Transcriber(artifact), cache_weights(artifact)
    monkeypatch.setattr(expansion_cache, "_MAX_CACHE_BYTES", 1)
    cache_weights(write_packed_artifact(tmp_path / "other", make_record({0: BYTES})))
    assert not path.exists()
    expected = Transcriber(UNPACKED_ARTIFACT).transcribe(samples, temperature=0)
    assert transcriber.transcribe(samples, temperature=0).tokens == expected.tokens


def test_eviction_during_a_load_falls_back_to_memory(
    artifact, cache, expansions, expected_outputs, monkeypatch
):
    def create_session_and_evict(*arguments, create_session=engine.create_session):
        session = create_session(*arguments)
        shutil.rmtree(cache, ignore_errors=True)
        return session

    monkeypatch.setattr(engine, "create_session", create_session_and_evict)
    assert compute_artifact_outputs(artifact) == expected_outputs
    assert expansions == ["cache", "memory"]


@pytest.mark.parametrize("has_cache", [True, False])
@pytest.mark.parametrize(
    "content",
    [
        pytest.param(make_record({len(WEIGHTS) - 7: BYTES}), id="offset past the end"),
        pytest.param(make_record({-8: BYTES}), id="negative offset"),
        pytest.param(make_record({"codes": BYTES}), id="name"),
        pytest.param(make_record({0: BYTES.astype(np.float64)}), id="type"),
        pytest.param(make_record({0: BYTES})[:-1], id="truncated record"),
        pytest.param(make_record({0: BYTES}) + b"\0\0", id="truncated length"),
        pytest.param(b"\xff\xff\xff\xffonnx", id="length"),
        pytest.param(b"\4\0\0\0onnx", id="not a model"),
    ],
)
def test_invalid_record_is_reported_as_damage(cache, tmp_path, content, has_cache):
    if not has_cache:
        cache.parent.touch()
    with pytest.raises(InputError, match=r"is damaged \(weights.gz: "):
        Transcriber(write_packed_artifact(tmp_path / "packed", content))
    assert not list_cached_files(cache)


@pytest.mark.parametrize("kept_bytes", [slice(-4), slice(5000), slice(1, None), slice(0)])
def test_invalid_gzip_stream_is_reported_as_damage(artifact, kept_bytes):
    manifest, path = read_manifest(artifact), artifact / "weights.gz"
    path.write_bytes(path.read_bytes()[kept_bytes])
    with pytest.raises(InputError, match="does not match its checksum"):
        Transcriber(artifact)
    if path.stat().st_size:
        write_manifest(manifest, artifact)
        with pytest.raises(InputError, match=r"is damaged \(weights.gz: "):
            Transcriber(artifact)
