"""Transcribe and time clips with one Python runtime, in that runtime's own environment.

This file runs as a script, so at module level it imports the standard library and numpy only.
Standard input holds a JSON object with `runtime`, the name of a loader, and `job`, a `Job`.
data/worker.mjs implements the same protocol for the JavaScript runtimes.
"""

import json
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import Any

import numpy as np

SAMPLE_RATE = 16_000
WARM_UP_SAMPLES = 10 * SAMPLE_RATE


@dataclass(frozen=True)
class JobClip:
    path: Path  # raw float32 mono PCM at SAMPLE_RATE
    language: str | None  # None lets the runtime detect it


@dataclass(frozen=True)
class Job:
    """The clips that a worker transcribes. It writes its `JobResult` to `result_path`."""

    model_directory: Path
    thread_count: int
    clips: Sequence[JobClip]
    result_path: Path
    warm_up: bool = True  # first transcribe the start of the first clip, untimed
    # Keyword arguments of the runtime's transcribe call, such as `beam_size`.
    transcribe_options: Mapping[str, Any] = field(default_factory=dict)
    # Settings that one loader reads and the others ignore, such as transformers.js's `dtype`.
    runtime_options: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class JobResult:
    texts: list[str]
    latencies_seconds: list[float]  # of each clip, from samples in memory to text
    version: str  # the runtime's name and version
    peak_memory_bytes: int = 0  # 0 if it was not measured
    load_seconds: float = 0

    def write(self, path: Path) -> None:
        path.write_text(json.dumps(asdict(self)))


@dataclass(frozen=True)
class LoadedRuntime:
    transcribe: Callable[[np.ndarray, str | None], str]  # from samples and a language to text
    version: str


RuntimeLoader = Callable[[Job], LoadedRuntime]


def load_phoneprune(job: Job) -> LoadedRuntime:
    from phoneprune_runtime import Transcriber
    from phoneprune_runtime.inference.sessions import onnxruntime

    transcriber = Transcriber(job.model_directory, job.thread_count)

    def transcribe(samples: np.ndarray, language: str | None) -> str:
        options: dict[str, Any] = {"language": language, **job.transcribe_options}
        return transcriber.transcribe(samples, **options).text

    return LoadedRuntime(transcribe, f"ONNX Runtime {onnxruntime.__version__}")


def load_sherpa_onnx(job: Job) -> LoadedRuntime:
    import sherpa_onnx

    @cache
    def get_recognizer(language: str | None) -> Any:
        return sherpa_onnx.OfflineRecognizer.from_whisper(
            encoder=str(job.model_directory / "encoder.int8.onnx"),
            decoder=str(job.model_directory / "decoder.int8.onnx"),
            tokens=str(job.model_directory / "tokens.txt"),
            language=language,
            num_threads=job.thread_count,
        )

    def transcribe(samples: np.ndarray, language: str | None) -> str:
        recognizer = get_recognizer(language)
        stream = recognizer.create_stream()
        stream.accept_waveform(SAMPLE_RATE, samples)
        recognizer.decode_stream(stream)
        return stream.result.text

    return LoadedRuntime(transcribe, f"sherpa-onnx {sherpa_onnx.__version__}")


def load_optimum(job: Job) -> LoadedRuntime:
    import onnxruntime
    from optimum.onnxruntime import ORTModelForSpeechSeq2Seq
    from transformers import WhisperProcessor

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = job.thread_count
    options.add_session_config_entry("session.force_spinning_stop", "1")
    model_directory = str(job.model_directory)
    model = ORTModelForSpeechSeq2Seq.from_pretrained(model_directory, session_options=options)
    processor = WhisperProcessor.from_pretrained(model_directory)

    def transcribe(samples: np.ndarray, language: str | None) -> str:
        features = processor(samples, sampling_rate=SAMPLE_RATE, return_tensors="pt").input_features
        if not model.generation_config.is_multilingual:
            language = None
        tokens = model.generate(features, language=language)[0]
        return processor.decode(tokens, skip_special_tokens=True)

    return LoadedRuntime(transcribe, f"optimum-onnx {metadata.version('optimum-onnx')}")


RUNTIME_LOADERS: Mapping[str, RuntimeLoader] = {
    "phoneprune": load_phoneprune,
    "sherpa": load_sherpa_onnx,
    "optimum": load_optimum,
}


def run_worker(loaders: Mapping[str, RuntimeLoader]) -> None:
    """Run the job on standard input with the loader that it names, and write the result."""
    request = json.load(sys.stdin)
    job = _parse_job(request["job"])
    _run_job(job, loaders[request["runtime"]]).write(job.result_path)


def _parse_job(fields: Mapping[str, Any]) -> Job:
    return Job(
        model_directory=Path(fields["model_directory"]),
        thread_count=fields["thread_count"],
        clips=[JobClip(Path(clip["path"]), clip["language"]) for clip in fields["clips"]],
        result_path=Path(fields["result_path"]),
        warm_up=fields["warm_up"],
        transcribe_options=fields["transcribe_options"],
        runtime_options=fields["runtime_options"],
    )


def _run_job(job: Job, load_runtime: RuntimeLoader) -> JobResult:
    start_time = time.perf_counter()
    runtime = load_runtime(job)
    load_seconds = time.perf_counter() - start_time
    if job.warm_up:
        clip = job.clips[0]
        runtime.transcribe(np.fromfile(clip.path, np.float32, count=WARM_UP_SAMPLES), clip.language)
    texts, latencies_seconds = [], []
    for clip in job.clips:
        samples = np.fromfile(clip.path, np.float32)
        start_time = time.perf_counter()
        texts.append(runtime.transcribe(samples, clip.language).strip())
        latencies_seconds.append(time.perf_counter() - start_time)
    return JobResult(
        texts=texts,
        latencies_seconds=latencies_seconds,
        version=runtime.version,
        peak_memory_bytes=_read_peak_memory_bytes(),
        load_seconds=load_seconds,
    )


def _read_peak_memory_bytes() -> int:
    """Return this process's peak resident set size on Linux, and 0 elsewhere."""
    if sys.platform != "linux":
        return 0
    status = Path("/proc/self/status").read_text()
    peak_kibibytes = int(status.split("VmHWM:")[1].split()[0])
    return peak_kibibytes * 1024


if __name__ == "__main__":
    run_worker(RUNTIME_LOADERS)
