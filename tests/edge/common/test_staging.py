"""Atomic replacement of output directories."""

from pathlib import Path

import pytest

from phoneprune_edge.common.staging import DestinationError, stage_directory
from phoneprune_runtime import InputError
from phoneprune_runtime.artifact.directories import get_directory_size
from phoneprune_runtime.artifact.manifest import ARTIFACT_FORMAT


def write_output(destination, file_name):
    with stage_directory(destination, ARTIFACT_FORMAT) as staging:
        (staging.output_directory / file_name).write_text(file_name)
        ARTIFACT_FORMAT.write_header(staging.output_directory, {})


def list_paths(directory):
    return sorted(str(path.relative_to(directory)) for path in directory.rglob("*"))


def test_scratch_directory_starts_empty_and_is_removed(tmp_path):
    with stage_directory(tmp_path / "out", ARTIFACT_FORMAT) as staging:
        assert list(staging.scratch_directory.iterdir()) == []
        (staging.scratch_directory / "temporary").touch()
        (staging.output_directory / "result").touch()
    assert list_paths(tmp_path) == ["out", "out/result"]


def test_previous_output_is_replaced_entirely(tmp_path):
    write_output(tmp_path / "out", "old")
    write_output(tmp_path / "out", "new")
    assert list_paths(tmp_path) == ["out", "out/manifest.json", "out/new"]


def test_interrupt_preserves_previous_output(tmp_path):
    write_output(tmp_path / "out", "old")
    with (
        pytest.raises(KeyboardInterrupt),
        stage_directory(tmp_path / "out", ARTIFACT_FORMAT) as staging,
    ):
        (staging.output_directory / "partial").touch()
        raise KeyboardInterrupt
    assert list_paths(tmp_path) == ["out", "out/manifest.json", "out/old"]


@pytest.mark.parametrize("has_previous_output", [False, True])
def test_unlisted_file_is_never_removed(tmp_path, has_previous_output):
    if has_previous_output:
        write_output(tmp_path / "out", "old")
    (tmp_path / "out").mkdir(exist_ok=True)
    (tmp_path / "out" / "notes.txt").write_text("user data")
    with pytest.raises(InputError, match=r"notes\.txt"):
        write_output(tmp_path / "out", "new")
    with pytest.raises(InputError, match="is a file"):
        write_output(tmp_path / "out" / "notes.txt", "new")
    assert (tmp_path / "out" / "notes.txt").read_text() == "user data"


@pytest.mark.parametrize(
    "name", [".DS_Store", "._old", "Thumbs.db", "Desktop.ini", "onnx/.DS_Store", "@eaDir/old/index"]
)
def test_os_metadata_neither_blocks_a_build_nor_enters_its_manifest(tmp_path, name):
    def create_file(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("content")

    for _ in range(2):
        with stage_directory(tmp_path / "out", ARTIFACT_FORMAT) as staging:
            directory = staging.output_directory
            create_file(directory / "onnx" / "graph")
            create_file(directory / name)
            assert get_directory_size(directory) == len("content")
            ARTIFACT_FORMAT.write_header(directory, {})
            if (tmp_path / "out").exists():
                create_file(tmp_path / "out" / name)
    assert ARTIFACT_FORMAT.get_owned_files(tmp_path / "out") == {"manifest.json", "onnx/graph"}
    assert list(tmp_path.iterdir()) == [tmp_path / "out"]


def test_os_metadata_in_an_older_manifest_may_change(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("phoneprune_runtime.artifact.directories.is_os_metadata", lambda _: False)
        write_output(tmp_path / "out", ".DS_Store")
    (tmp_path / "out" / ".DS_Store").write_text("changed")
    assert ".DS_Store" in ARTIFACT_FORMAT.get_owned_files(tmp_path / "out")
    assert ARTIFACT_FORMAT.read_header(tmp_path / "out") == {}
    assert ARTIFACT_FORMAT.find_modified_files(tmp_path / "out") == []


@pytest.mark.parametrize("conflict", ["file inside", "file", "link"])
def test_output_is_recovered_if_destination_becomes_occupied(tmp_path, conflict):
    destination = tmp_path / "out"
    (tmp_path / "out-recovered").mkdir()
    with (
        pytest.raises(DestinationError, match=f"is in {tmp_path}/out-recovered-2$"),
        stage_directory(destination, ARTIFACT_FORMAT) as staging,
    ):
        (staging.output_directory / "new").touch()
        if conflict == "file inside":
            destination.mkdir()
        elif conflict == "link":
            destination.symlink_to(tmp_path / "out-recovered")
        user_file = destination if conflict == "file" else destination / "notes.txt"
        user_file.write_text("user data")
    assert user_file.read_text() == "user data" and list_paths(tmp_path / "out-recovered-2") == [
        "new"
    ]


def test_file_created_during_swap_is_preserved(tmp_path, monkeypatch):
    write_output(tmp_path / "out", "old")
    rename = Path.rename

    def add_file_and_rename(path, target):
        if path == tmp_path / "out":
            (path / "notes.txt").touch()
        return rename(path, target)

    monkeypatch.setattr(Path, "rename", add_file_and_rename)
    with pytest.raises(DestinationError, match=r"out contains notes\.txt"):
        write_output(tmp_path / "out", "new")
    assert list_paths(tmp_path / "out") == ["manifest.json", "notes.txt", "old"]
    assert list_paths(tmp_path / "out-recovered") == ["manifest.json", "new"]


def test_output_that_cannot_be_renamed_stays_in_the_staging_directory(tmp_path, monkeypatch):
    def fail_rename(path, target):
        raise PermissionError("read-only")

    monkeypatch.setattr(Path, "rename", fail_rename)
    with pytest.raises(DestinationError, match="which the next run removes") as raised:
        write_output(tmp_path / "out", "new")
    assert list_paths(raised.value.output_directory) == ["manifest.json", "new"]
    assert not list(tmp_path.rglob("scratch"))


def test_a_failed_run_removes_only_the_parents_that_it_created(tmp_path):
    (tmp_path / "existing").mkdir()
    with pytest.raises(InputError), stage_directory(tmp_path / "existing/a/b/out", ARTIFACT_FORMAT):
        (tmp_path / "existing/a/.DS_Store").touch()
        raise InputError
    assert list_paths(tmp_path) == ["existing"]
    with pytest.raises(InputError), stage_directory(tmp_path / "a/b/out", ARTIFACT_FORMAT):
        (tmp_path / "a/notes.txt").touch()
        raise InputError
    assert list_paths(tmp_path) == ["a", "a/notes.txt", "existing"]


def test_concurrent_writer_is_rejected_without_side_effects(tmp_path):
    with stage_directory(tmp_path / "out", ARTIFACT_FORMAT) as staging:
        (staging.output_directory / "first").touch()
        with pytest.raises(InputError, match="another run"):
            write_output(tmp_path / "out", "second")
    assert list_paths(tmp_path) == ["out", "out/first"]


def test_interrupted_swap_is_rolled_back_by_next_run(tmp_path):
    write_output(tmp_path / "out", "old")
    (tmp_path / ".out.phoneprune-partial" / "output").mkdir(parents=True)
    (tmp_path / "out").rename(tmp_path / ".out.phoneprune-partial" / "replaced")
    with pytest.raises(ZeroDivisionError), stage_directory(tmp_path / "out", ARTIFACT_FORMAT):
        raise ZeroDivisionError
    assert list_paths(tmp_path) == ["out", "out/manifest.json", "out/old"]
