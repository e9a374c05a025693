"""Run an exported artifact in a real host: a separate process with its own packages."""

import json
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, is_dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from phoneprune_edge.hosts.environments import ensure_node_modules, ensure_python_environment
from phoneprune_edge.hosts.subprocesses import find_executable, run_command
from phoneprune_edge.hosts.web_server import Routes, build_page_routes, serve_files
from phoneprune_edge.hosts.worker import Job, JobClip, JobResult
from phoneprune_runtime.artifact.directories import list_entries
from phoneprune_runtime.audio.constants import Samples

# Runs a job to completion, which writes a `JobResult` to `job.result_path`.
HostRunner = Callable[[Job], None]

SHERPA_ONNX_PACKAGE = "sherpa-onnx==2.0.4"
OPTIMUM_PACKAGE = "optimum-onnx==0.1.0"
TRANSFORMERS_JS_PACKAGE = "@huggingface/transformers@4.3.2"
PLAYWRIGHT_PACKAGE = "playwright-core@1.66.1"

PYTHON_WORKER = Path(__file__).with_name("worker.py")
_DATA_DIRECTORY = Path(__file__).parent / "data"
_NODE_WORKER = _DATA_DIRECTORY / "worker.mjs"


@dataclass(frozen=True)
class BrowserConfig:
    """What `runInPage` in data/driver.mjs needs to open a page in Chromium."""

    url: str
    executable: str
    node_modules: Path  # holds Playwright


def transcribe_in_host(
    run_host: HostRunner,
    model_directory: Path,
    utterances: Sequence[tuple[Samples, str | None]],
    thread_count: int,
    *,
    warm_up: bool = True,
    transcribe_options: Mapping[str, Any] | None = None,
    runtime_options: Mapping[str, Any] | None = None,
) -> JobResult:
    """Transcribe and time `utterances`, pairs of samples and a language, with `run_host`.

    `Job` describes the keyword arguments.
    """
    with TemporaryDirectory() as temporary_directory:
        clips = []
        for index, (samples, language) in enumerate(utterances):
            path = Path(temporary_directory, f"{index}.f32")
            samples.tofile(path)
            clips.append(JobClip(path, language))
        job = Job(
            model_directory=model_directory.resolve(),
            thread_count=thread_count,
            clips=clips,
            result_path=Path(temporary_directory, "result.json"),
            warm_up=warm_up,
            transcribe_options=transcribe_options or {},
            runtime_options=runtime_options or {},
        )
        run_host(job)
        return JobResult(**json.loads(job.result_path.read_bytes()))


def run_python_worker(
    interpreter_command: Sequence[str | Path],
    script: Path,
    runtime: str,
    job: Job,
    extra_env: Mapping[str, str] | None = None,
) -> None:
    """Run `job` in the worker `script`, with its loader named `runtime`."""
    # Idle BLAS threads would spin on the cores that the runtime needs.
    env = {"OPENBLAS_NUM_THREADS": "1", **(extra_env or {})}
    request = _encode_request(runtime=runtime, job=job)
    run_command(*interpreter_command, "-P", script, stdin=request, extra_env=env)


def run_node_script(script: Path, **arguments: object) -> None:
    """Run `script` in Node, with `arguments` as a JSON object on its standard input."""
    node = find_executable("node", required_by="a JavaScript host")
    run_command(node, script, stdin=_encode_request(**arguments))


def prepare_browser(url: str) -> BrowserConfig:
    """Find Chromium and install Playwright, for a Node script that opens `url`."""
    executable = find_executable(
        "chromium", "chromium-browser", "google-chrome", required_by="a browser host"
    )
    return BrowserConfig(url, executable, ensure_node_modules(PLAYWRIGHT_PACKAGE))


def _encode_request(**arguments: object) -> str:
    def encode_value(value: object) -> object:
        if is_dataclass(value) and not isinstance(value, type):
            return asdict(value)
        return str(value)  # a Path

    return json.dumps(arguments, default=encode_value)


def _run_in_chromium(runtime: str, runtime_routes: Routes, job: Job) -> None:
    routes = {
        **runtime_routes,
        "/": _DATA_DIRECTORY / "blank.html",
        "/runtimes.mjs": _DATA_DIRECTORY / "runtimes.mjs",
        **{f"/{clip.path.name}": clip.path for clip in job.clips},
    }
    # The page fetches each clip by its file name, as a relative URL.
    clips = [replace(clip, path=Path(clip.path.name)) for clip in job.clips]
    with serve_files(routes) as url:
        browser = prepare_browser(url)
        page_job = replace(job, clips=clips)
        run_node_script(_NODE_WORKER, runtime=runtime, job=page_job, browser=browser)


def _run_web_runtime(job: Job) -> None:
    _run_in_chromium("phoneprune", build_page_routes(job.model_directory), job)


def _run_python_runtime(job: Job) -> None:
    run_python_worker([sys.executable], PYTHON_WORKER, "phoneprune", job)


def _run_sherpa_onnx(job: Job) -> None:
    python = ensure_python_environment(SHERPA_ONNX_PACKAGE)
    run_python_worker([python], PYTHON_WORKER, "sherpa", job)


def _run_optimum(job: Job) -> None:
    python = ensure_python_environment(OPTIMUM_PACKAGE)
    run_python_worker([python], PYTHON_WORKER, "optimum", job)


def _run_transformers_js(job: Job) -> None:
    node_modules = ensure_node_modules(TRANSFORMERS_JS_PACKAGE)
    run_node_script(_NODE_WORKER, job=job, node_modules=node_modules)


def _run_transformers_js_in_chromium(job: Job) -> None:
    node_modules = ensure_node_modules(TRANSFORMERS_JS_PACKAGE)
    artifact = job.model_directory
    ort_files = (node_modules / "onnxruntime-web/dist").glob("ort-*")
    routes = {
        **{f"/artifact/{name}": artifact / name for name in list_entries(artifact)},
        **{f"/{path.name}": path for path in ort_files},
        "/transformers.js": node_modules / "@huggingface/transformers/dist/transformers.min.js",
    }
    _run_in_chromium("transformers", routes, job)


HOST_RUNNERS: dict[str, HostRunner] = {
    "chromium": _run_web_runtime,
    "python": _run_python_runtime,
    "sherpa-onnx": _run_sherpa_onnx,
    "optimum": _run_optimum,
    "transformers.js": _run_transformers_js,
    "transformers.js-chromium": _run_transformers_js_in_chromium,
}
