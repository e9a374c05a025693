"""The C host. Requires `cc`, zlib, and ONNXRUNTIME_INCLUDE: onnxruntime_c_api.h's directory."""

import os
import subprocess
from pathlib import Path

import numpy as np
import pytest

from phoneprune_edge.evaluation.error_rates import count_errors
from phoneprune_export.targets import MOBILE
from phoneprune_export.transforms.padding_compression import NO_PADDING_COMPRESSION
from phoneprune_runtime import Transcriber
from phoneprune_runtime.audio.constants import SAMPLE_RATE
from phoneprune_runtime.inference.sessions import onnxruntime
from tests.tiny_models import copy_directory

pytestmark = pytest.mark.slow

SOURCE_DIRECTORY = Path(__file__).parents[2] / "runtime" / "c"
COMPILER_FLAGS = ["-std=c11", "-O1", "-Wall", "-Wextra", "-Werror"]
SANITIZER_FLAGS = ["-fsanitize=address,undefined", "-fno-sanitize-recover"]


@pytest.fixture(scope="module")
def run_example(tmp_path_factory):
    """Compile example.c with sanitizers, and return a function that runs it."""
    include_directory = os.environ.get("ONNXRUNTIME_INCLUDE")
    if not include_directory:
        pytest.skip("ONNXRUNTIME_INCLUDE is not set")
    build_directory = tmp_path_factory.mktemp("c")
    executable, samples_path = build_directory / "example", build_directory / "samples.f32"
    library = build_directory / "libonnxruntime.so.1"  # its soname, which the wheel does not use
    library.symlink_to(next(Path(onnxruntime.__file__).parent.glob("capi/libonnxruntime.so.*")))
    flags = [*COMPILER_FLAGS, *SANITIZER_FLAGS, "-isystem", include_directory]
    linker_flags = [library, f"-Wl,-rpath,{build_directory}", "-lz", "-lm"]
    sources = SOURCE_DIRECTORY.glob("*.c")
    subprocess.run(["cc", *flags, *sources, *linker_flags, "-o", executable], check=True)

    def run_executable(artifact, samples, language=None):
        samples.tofile(samples_path)
        command = [executable, artifact, samples_path]
        if language:
            command.append(language)
        return subprocess.run(command, capture_output=True, encoding="utf-8")

    return run_executable


@pytest.mark.network
def test_c_host_matches_python_runtime(run_example, get_target_artifact, edge_case_utterances):
    artifact = get_target_artifact("ort-mobile")
    transcriber = Transcriber(artifact)
    for samples, language in edge_case_utterances:
        process = run_example(artifact, samples)
        assert (process.returncode, process.stderr) == (0, "")
        expected = transcriber.transcribe(samples, batch_size=1)
        errors = count_errors([expected.text], [process.stdout], language)
        assert errors.edits[0] <= 0.02 * errors.lengths[0]
    assert errors.lengths[0] > 90  # the last utterance spans two windows


def test_output_without_eot_is_truncated_to_valid_utf8(run_example, checkpoint, samples, tmp_path):
    MOBILE.write_artifact(checkpoint, tmp_path, NO_PADDING_COMPRESSION)
    samples = samples[: 5 * SAMPLE_RATE]
    process = run_example(tmp_path, samples, "ko")
    expected = Transcriber(tmp_path).transcribe(samples, "ko", temperature=0)
    assert expected.looped and process.returncode == 0
    assert process.stdout.strip() == expected.text.replace("\0", "")


@pytest.mark.network
@pytest.mark.parametrize(
    ("truncated_file", "language", "expected_error"),
    [
        (None, "de", "unsupported language 'de': the model supports en,ko"),
        ("tokens.bin", "en", "tokens.bin is corrupt"),
        ("encoder.ort", "en", "ONNX Runtime: "),
    ],
)
def test_invalid_input_is_reported_without_memory_leaks(
    run_example, get_target_artifact, tmp_path, truncated_file, language, expected_error
):
    artifact = copy_directory(get_target_artifact("ort-mobile"), tmp_path)
    if truncated_file:
        os.truncate(artifact / truncated_file, 999)
    process = run_example(artifact, np.zeros(9, np.float32), language)
    assert process.returncode == 1
    assert expected_error in process.stderr
    assert "Sanitizer" not in process.stderr
