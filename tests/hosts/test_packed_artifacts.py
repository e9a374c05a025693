"""Packed artifacts in the browser runtime and in `verify`."""

import hashlib
import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import phoneprune_edge.hosts
from phoneprune_edge import verify_artifact
from phoneprune_edge.hosts.runner import prepare_browser, run_node_script
from phoneprune_edge.hosts.web_server import build_page_routes, ensure_onnxruntime_web, serve_files
from phoneprune_edge.model.loading import load_model
from phoneprune_export.quantization import (
    QuantizedTensor,
    compute_grid_exponents,
    compute_grid_scales,
)
from phoneprune_export.targets import TARGETS
from phoneprune_export.transforms.padding_compression import NO_PADDING_COMPRESSION
from phoneprune_export.weight_names import EMBEDDING, is_linear_parameter, runs_on_encoder_frames
from phoneprune_runtime.artifact.manifest import read_manifest
from phoneprune_runtime.inference.expansion import expand_weights
from tests.compatibility.outputs import FORMAT_1
from tests.hosts.conftest import skip_unless_installed
from tests.runtime.packed_artifacts import WEIGHTS, make_record, write_packed_artifact
from tests.tiny_models import write_tiny_checkpoint

pytestmark = [
    pytest.mark.slow,
    pytest.mark.network,
    pytest.mark.usefixtures("persistent_environments"),
]

TEST_DIRECTORY = Path(__file__).parent
BLANK_PAGE = Path(phoneprune_edge.hosts.__file__).parent / "data/blank.html"
CORRUPT_FILE_MESSAGE = ".gz is corrupt: copy it again"


def quantize_matrices(checkpoint, step_range, decoder_bits):
    """Make every matrix variable-rate, with steps in `step_range` times each row's RMS."""
    weights, tensors = checkpoint.weights, {}
    names = [name for name in weights if is_linear_parameter(name) and name.endswith(".weight")]
    for weight_name in [*names, EMBEDDING]:
        name, weight = weight_name.removesuffix(".weight"), weights[weight_name]
        bits = 8 if name == EMBEDDING or runs_on_encoder_frames(name) else decoder_bits
        steps = weight.std(axis=1) * np.geomspace(*step_range, len(weight))
        steps = np.maximum(steps, np.abs(weight).max(axis=1) / 100) + 1e-9
        scales = compute_grid_scales(np.rint(compute_grid_exponents(steps[:, None])))
        input_scales = compute_grid_scales(np.arange(weight.shape[1]) % 3)
        limit = 2 ** (bits - 1) - 1
        codes = np.rint(weight / scales / input_scales).clip(-limit, limit).astype(np.int8)
        bias = weights.get(f"{name}.bias", np.zeros(0, np.float32))
        tensors[name] = QuantizedTensor(codes, scales, bias, bits, weight.shape[1], input_scales)
    return replace(checkpoint, quantized_tensors=tensors).dequantize()


def load_in_node(artifact, directory):
    """Return the results of load_packed.mjs: an encoder checksum or an error, for each server."""
    skip_unless_installed("npm", "node")
    run_node_script(
        TEST_DIRECTORY / "load_packed.mjs",
        artifact=artifact,
        node_modules=ensure_onnxruntime_web(),
        result_path=directory / "result.json",
    )
    return json.loads((directory / "result.json").read_bytes())


@pytest.mark.parametrize("target", ["web", "native"])
def test_chromium_expands_to_the_same_bytes_as_python_and_caches_them(tmp_path, target):
    skip_unless_installed("npm", "chromium")
    source = write_tiny_checkpoint(tmp_path / "source", d_model=128, encoder_ffn_dim=512)
    checkpoint = quantize_matrices(load_model(str(source)), (0.1, 4), decoder_bits=4)
    (artifact := tmp_path / "artifact").mkdir()
    TARGETS[target].write_artifact(checkpoint, artifact, NO_PADDING_COMPRESSION)
    weights = expand_weights(artifact / "weights.gz", read_manifest(artifact).expanded_size_bytes)
    with serve_files(build_page_routes(artifact) | {"/": BLANK_PAGE}) as url:
        run_node_script(
            TEST_DIRECTORY / "expand_in_page.mjs",
            browser=prepare_browser(url),
            result_path=tmp_path / "result.json",
        )
    report = json.loads((tmp_path / "result.json").read_bytes())
    assert len(report["results"]) == 6
    for state, result in report["results"].items():
        assert bytes(result["sha256"]) == hashlib.sha256(weights).digest(), state
        assert result["isExpanded"] == (state != "cached"), state
    assert report["entryCount"] == 1


def test_verify_runs_a_packed_artifact_in_chromium_and_python(clip, tmp_path):
    skip_unless_installed("npm", "chromium")
    source = replace(load_model("openai/whisper-tiny"), languages=["en"])
    checkpoint = quantize_matrices(source, (0.05, 0.1), decoder_bits=8)
    TARGETS["web"].write_artifact(checkpoint, tmp_path, NO_PADDING_COMPRESSION)
    assert not (tmp_path / "weights.bin").exists()
    for host in ("chromium", "python"):
        (result,) = verify_artifact(tmp_path, clip.audio, host=host).languages
        assert result.disagreement.value < 0.15


@pytest.mark.parametrize("version", [1, 2])
def test_packed_artifact_loads_with_content_encoding_unless_truncated(tmp_path, version):
    artifact = FORMAT_1 / "packed-artifact" if version == 1 else write_packed_artifact(tmp_path)
    results = load_in_node(artifact, tmp_path)
    plain, encoded, chunked = results["complete"]
    assert isinstance(plain, list) and plain == encoded == chunked
    assert len(results["truncated"]) == 3
    for message in results["truncated"]:
        assert message.endswith(CORRUPT_FILE_MESSAGE)


@pytest.mark.parametrize("name", [len(WEIGHTS) - 7, "codes"])
def test_output_without_a_valid_offset_is_rejected(tmp_path, name):
    artifact = write_packed_artifact(tmp_path, make_record({name: np.zeros(8, np.uint8)}))
    for message in load_in_node(artifact, tmp_path)["complete"]:
        assert message.endswith(CORRUPT_FILE_MESSAGE)


def test_newer_format_version_is_rejected(tmp_path):
    path = write_packed_artifact(tmp_path) / "manifest.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"version": 3}))
    for message in load_in_node(path.parent, tmp_path)["complete"]:
        assert "has format version 3" in message
