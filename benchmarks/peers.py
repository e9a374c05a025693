"""Install each peer runtime in its own environment, and convert a checkpoint for it."""

import math
import os
import shutil
import sys
import sysconfig
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from benchmarks.cache import get_benchmark_cache, get_model_cache
from phoneprune_edge.hosts.environments import ensure_directory
from phoneprune_edge.hosts.runner import run_python_worker
from phoneprune_edge.hosts.subprocesses import run_command
from phoneprune_edge.hosts.worker import Job
from phoneprune_runtime import InputError

_TORCH_PACKAGE = "torch==2.13.0"
PEER_WORKER = Path(__file__).with_name("peer_worker.py")
_OPTIMUM_TASK = "automatic-speech-recognition-with-past"
_MOONSHINE_FILES = (
    "config.json",
    "tokenizer.json",
    "onnx/encoder_model_quantized.onnx",
    "onnx/decoder_model_merged_quantized.onnx",
)


@dataclass(frozen=True)
class Peer:
    label: str
    runtime: str  # the name of its loader in peer_worker.py
    pip_arguments: tuple[str, ...]  # empty if it runs in this interpreter
    # Takes the environment's `bin` directory, the model and the output directory.
    convert_model: Callable[[Path, str, Path], None]
    batch_size: int = 1  # in windows
    fixed_model: str | None = None  # the only model that it runs; None for any Whisper checkpoint
    language: str | None = None  # the only language that it supports; None for Whisper's
    duration_range_seconds: tuple[float, float] = (0, math.inf)  # of one clip

    @property
    def environment_directory(self) -> Path:
        return get_benchmark_cache() / "environments" / self.runtime

    @property
    def interpreter(self) -> Path:
        if not self.pip_arguments:
            return Path(sys.executable)
        return self.environment_directory / "bin" / "python"

    def find_incompatibility(self, language: str, durations_seconds: Sequence[float]) -> str | None:
        """Return why this peer cannot transcribe such clips, or None if it can."""
        if self.language not in (None, language):
            return f"{self.label} supports only the language {self.language}, got {language}"
        min_seconds, max_seconds = self.duration_range_seconds
        for seconds in durations_seconds:
            if not min_seconds <= seconds <= max_seconds:
                return (
                    f"{self.label} supports clips of {min_seconds:g} to {max_seconds:g} s, "
                    f"got one of {seconds:.2f} s"
                )
        return None

    def require_support(self, language: str, durations_seconds: Sequence[float]) -> None:
        if message := self.find_incompatibility(language, durations_seconds):
            raise InputError(message)

    def run_job(self, job: Job) -> None:
        # A source build of pywhispercpp looks for its libraries where it was compiled.
        library_path = sysconfig.get_path("platlib", vars={"platbase": self.environment_directory})
        job = replace(job, runtime_options={**job.runtime_options, "batch_size": self.batch_size})
        extra_env = {"LD_LIBRARY_PATH": library_path}
        run_python_worker([self.interpreter], PEER_WORKER, self.runtime, job, extra_env)


def prepare_peer(peer: Peer, model: str) -> Path:
    """Return the directory of `model` in the peer's format. Both it and the peer are cached."""
    model = peer.fixed_model or model
    if peer.pip_arguments:
        ensure_directory(
            peer.environment_directory, f"Installing {peer.label}", partial(_install_peer, peer)
        )
    return ensure_directory(
        get_model_cache(model) / peer.label.replace(" ", "-"),
        f"Converting {model} for {peer.label}",
        partial(peer.convert_model, peer.interpreter.parent, model),
    )


def _install_peer(peer: Peer, directory: Path) -> None:
    run_command(sys.executable, "-m", "venv", directory)
    pip_install: list[str | Path] = [peer.interpreter, "-m", "pip", "install"]
    if peer.runtime != "whisper_cpp":  # the other peers' converters need torch
        run_command(*pip_install, _TORCH_PACKAGE)
    extra_env = {"CMAKE_BUILD_PARALLEL_LEVEL": str(os.cpu_count())}
    run_command(*pip_install, *peer.pip_arguments, extra_env=extra_env)


def _convert_for_openvino(
    weight_format: str, bin_directory: Path, model: str, output_directory: Path
) -> None:
    flags = ["--model", model, "--weight-format", weight_format, "--task", _OPTIMUM_TASK]
    run_command(bin_directory / "optimum-cli", "export", "openvino", *flags, output_directory)


def _convert_for_faster_whisper(bin_directory: Path, model: str, output_directory: Path) -> None:
    flags = ["--model", model, "--quantization", "int8", "--output_dir", str(output_directory)]
    flags += ["--copy_files", "tokenizer.json", "preprocessor_config.json"]
    run_command(bin_directory / "ct2-transformers-converter", *flags)


def _convert_for_optimum(bin_directory: Path, model: str, output_directory: Path) -> None:
    flags = ["--model", model, "--task", _OPTIMUM_TASK]
    run_command(bin_directory / "optimum-cli", "export", "onnx", *flags, output_directory)
    # optimum loads only the merged decoder, so these must not count towards its size.
    for file_name in ("decoder_model.onnx", "decoder_with_past_model.onnx"):
        (output_directory / file_name).unlink(missing_ok=True)


def _convert_for_whisper_cpp(
    quantization: str, bin_directory: Path, model: str, output_directory: Path
) -> None:
    from benchmarks.ggml import write_ggml
    from phoneprune_edge.model.loading import load_model  # imports torch

    output_directory.mkdir()
    write_ggml(load_model(model), output_directory / "model.bin", quantization)


def _download_moonshine(bin_directory: Path, model: str, output_directory: Path) -> None:
    from phoneprune_edge.common.hub import download_snapshot

    snapshot_directory = download_snapshot(model, *_MOONSHINE_FILES)
    output_directory.mkdir()
    for name in _MOONSHINE_FILES:
        shutil.copy(snapshot_directory / name, output_directory)


def _make_openvino_peer(weight_format: str) -> Peer:
    return Peer(
        label=f"OpenVINO GenAI {weight_format}",
        runtime="openvino",
        pip_arguments=("openvino-genai", "optimum-intel", "nncf"),
        convert_model=partial(_convert_for_openvino, weight_format),
    )


def _make_whisper_cpp_peer(quantization: str) -> Peer:
    return Peer(
        label=f"whisper.cpp {quantization}",
        runtime="whisper_cpp",
        pip_arguments=("--no-binary", "pywhispercpp", "pywhispercpp"),  # compiled for this CPU
        convert_model=partial(_convert_for_whisper_cpp, quantization),
    )


_FASTER_WHISPER = Peer(
    label="faster-whisper int8",
    runtime="faster_whisper",
    pip_arguments=("faster-whisper", "transformers"),
    convert_model=_convert_for_faster_whisper,
)
PEERS = {
    "openvino-int8": _make_openvino_peer("int8"),
    "openvino-int4": _make_openvino_peer("int4"),
    "faster-whisper": _FASTER_WHISPER,
    "faster-whisper-batched": replace(
        _FASTER_WHISPER, label="faster-whisper batched", batch_size=8
    ),
    "whisper.cpp-q4_0": _make_whisper_cpp_peer("q4_0"),
    "whisper.cpp-q5_1": _make_whisper_cpp_peer("q5_1"),
    "whisper.cpp-q8_0": _make_whisper_cpp_peer("q8_0"),
    "optimum": Peer(
        label="optimum float",
        runtime="optimum",
        pip_arguments=("optimum-onnx[onnxruntime]",),
        convert_model=_convert_for_optimum,
    ),
    "moonshine": Peer(
        label="Moonshine int8",
        runtime="moonshine",
        pip_arguments=(),  # so it has the same ONNX Runtime as the artifacts
        convert_model=_download_moonshine,
        fixed_model="onnx-community/moonshine-base-ONNX",
        language="en",
        duration_range_seconds=(0.1, 64),  # its authors' package rejects other durations
    ),
}
