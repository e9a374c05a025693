"""The manifest's stored keys, version and checksums."""

import json

import pytest

from phoneprune_runtime import InputError, Transcriber
from phoneprune_runtime.artifact.manifest import read_manifest, write_manifest
from tests.compatibility.outputs import FORMAT_1
from tests.tiny_models import copy_directory


def test_manifest_is_written_under_its_stored_keys(tmp_path):
    directory = copy_directory(FORMAT_1 / "artifact", tmp_path)
    expected = json.loads((directory / "manifest.json").read_text())
    write_manifest(read_manifest(directory), directory)
    written = json.loads((directory / "manifest.json").read_text())
    assert written == expected | {"version": 2, "expanded_bytes": None, "crc32": written["crc32"]}


@pytest.mark.parametrize("name", ["weights.bin", "encoder.onnx", "tokens.bin", "manifest.json"])
@pytest.mark.parametrize("corruption", ["delete", "truncate", "flip bit"])
def test_damaged_artifact_is_rejected(tiny_artifact, tmp_path, name, corruption):
    path = copy_directory(tiny_artifact, tmp_path) / name
    content = bytearray(path.read_bytes())
    if corruption == "delete":
        path.unlink()
    elif corruption == "truncate":
        path.write_bytes(content[: len(content) // 2])
    else:
        # In the manifest, flip a digit so that the JSON stays valid.
        offset = content.index(b'"end": ') + 7 if name == "manifest.json" else len(content) // 2
        content[offset] ^= 1
        path.write_bytes(content)
    with pytest.raises(InputError, match=name):
        Transcriber(path.parent)


def test_reformatted_manifest_is_accepted(tiny_artifact, tmp_path):
    path = copy_directory(tiny_artifact, tmp_path) / "manifest.json"
    reformatted = json.dumps(json.loads(path.read_text()), indent=4, sort_keys=True)
    path.write_text(reformatted, "utf-8-sig", newline="\r\n")
    assert Transcriber(path.parent).manifest == read_manifest(tiny_artifact)


def test_newer_format_version_is_rejected(tiny_artifact, tmp_path):
    path = copy_directory(tiny_artifact, tmp_path) / "manifest.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"version": 99}))
    with pytest.raises(InputError, match=r"version 99.*upgrade"):
        Transcriber(path.parent)
