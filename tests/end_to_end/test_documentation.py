"""The examples of the manual run, and its links resolve."""

import io
import logging
import os
import re
import shlex
import shutil
import subprocess
import sys
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path

import pytest

from phoneprune_edge import export_artifact
from phoneprune_edge.calibration import data
from phoneprune_edge.hosts.environments import ensure_node_modules, ensure_python_environment
from phoneprune_edge.hosts.runner import (
    OPTIMUM_PACKAGE,
    SHERPA_ONNX_PACKAGE,
    TRANSFORMERS_JS_PACKAGE,
)
from phoneprune_edge.model import source_files, weights
from phoneprune_edge.speech.corpus import read_corpora
from tests.edge.invocation import COMMAND, invoke_main
from tests.hosts.conftest import skip_unless_installed
from tests.runtime.audio_files import encode_tracks

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").rglob("*.md"))]
RELEASED_EXAMPLES = ROOT / "tests" / "compatibility" / "released_examples.md"
PAGES_WITH_REAL_MODEL = ("runtime.md", RELEASED_EXAMPLES.name)  # they need words after a prompt
HOST_PACKAGES = {"import sherpa_onnx": SHERPA_ONNX_PACKAGE, "from optimum": OPTIMUM_PACKAGE}
CODE_BLOCK = re.compile(r"^```(\w*)\n(.*?)^```", re.MULTILINE | re.DOTALL)
COMMAND_LINE = re.compile(r"(?:^|\| )((?:phoneprune-edge|curl) .*)", re.MULTILINE)


def list_examples(page):
    """Return the language and code of each command line, and of each block but a browser's."""
    examples = []
    for language, code in CODE_BLOCK.findall(page.read_text("utf-8")):
        if language in ("python", "c") or (language == "js" and "node:" in code):
            examples.append((language, code))
        elif language == "sh":
            examples += [
                (language, line) for line in COMMAND_LINE.findall(code.replace("\\\n", ""))
            ]
    return examples


def run_in_node(code):
    skip_unless_installed("npm")
    Path("node_modules").symlink_to(ensure_node_modules(TRANSFORMERS_JS_PACKAGE))
    Path("example.mjs").write_text(code, "utf-8")
    subprocess.run(["node", "example.mjs"], check=True)


def compile_c(code):
    skip_unless_installed("cc")
    command = ["cc", "-fsyntax-only", "-Werror", "-I", ROOT / "runtime" / "c", "-xc", "-"]
    subprocess.run(command, input=code, text=True, check=True)


@dataclass
class ExampleRunner:
    capsys: pytest.CaptureFixture
    servers: ExitStack
    server_address: str = "127.0.0.1:8000"
    namespace: dict = field(default_factory=dict)

    def run_example(self, language, code):
        code = code.replace("127.0.0.1:8000", self.server_address)
        runners = {
            "sh": self.run_command,
            "python": self.run_python,
            "js": run_in_node,
            "c": compile_c,
        }
        runners[language](code)

    def run_command(self, code):
        program, *arguments = shlex.split(code, comments=True)
        if program == "curl":
            skip_unless_installed("curl")
            subprocess.run([program, "--fail", "--noproxy", "*", *arguments], check=True)
        elif arguments[0] in ("serve", "web"):
            self.start_server(arguments)
        else:
            assert invoke_main(self.capsys, *arguments).status == 0, code

    def run_python(self, code):
        for statement, package in HOST_PACKAGES.items():
            if statement in code:
                command = [ensure_python_environment(package), "-c", code]
                environment = os.environ | {"PYTHONPATH": str(ROOT / "runtime")}
                subprocess.run(command, env=environment, check=True)
                return
        exec(code, self.namespace)

    def start_server(self, arguments):
        """Start it on free ports in place of the documented ones."""
        if arguments[0] == "web":
            skip_unless_installed("npm")
        line = re.sub(r" --port \d+", "", shlex.join(arguments)).replace("--wyoming", "--wyoming 0")
        command = [*COMMAND, *shlex.split(line), "--port", "0"]
        process = subprocess.Popen(command, stderr=subprocess.PIPE, text=True)
        self.servers.enter_context(process)
        self.servers.callback(process.kill)
        matches = (re.search(r"http://([\w.]+:\d+)", line) for line in process.stderr)
        match = next(filter(None, matches), None)
        assert match, f"{arguments} exited without listening"
        self.server_address = match[1]


@pytest.fixture
def example_inputs(
    quick_pipeline, fixed_text_checkpoint, short_corpus, samples, tmp_path, monkeypatch, request
):
    """Create the files that examples may use, and serve a tiny checkpoint under any hub name."""
    monkeypatch.chdir(tmp_path)
    shutil.copytree(fixed_text_checkpoint, "my-fine-tune")
    shutil.copytree(short_corpus, "clips")
    shutil.copytree(short_corpus, "audio", ignore=shutil.ignore_patterns("*Grid", "*.jsonl"))
    for name, container, codec in (("meeting.m4a", "ipod", "aac"), ("clip.mp3", "mp3", "mp3")):
        Path(name).write_bytes(encode_tracks(container, codec, [[(0, samples)]]))
    shutil.copy("meeting.m4a", "lecture.mp4")
    samples.tofile("meeting.f32")
    pcm = (samples * 32767).astype("<i2").tobytes()
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BufferedReader(io.BytesIO(pcm))))
    for module in (source_files, weights):
        monkeypatch.setattr(module, "download_snapshot", lambda *_: fixed_text_checkpoint)
    monkeypatch.setattr(data, "load_synthetic_clips", lambda: read_corpora([short_corpus]))
    logger = logging.getLogger("phoneprune_edge")  # an example sets its level
    request.addfinalizer(lambda: logger.setLevel(logging.NOTSET))


@pytest.mark.usefixtures("persistent_environments", "example_inputs")
@pytest.mark.parametrize(
    "page",
    [page for page in [*PAGES, RELEASED_EXAMPLES] if list_examples(page)],
    ids=lambda p: p.name,
)
def test_examples_run(page, base_artifact, capsys):
    examples = list_examples(page)
    if page.name in PAGES_WITH_REAL_MODEL:
        shutil.copytree(base_artifact, "base")
    elif any(re.search(r"(?<!-o)[ \"]base([ \"]|$)", code) for _, code in examples):
        export_artifact("openai/whisper-base", "base")
    with ExitStack() as servers:
        runner = ExampleRunner(capsys, servers)
        for language, code in examples:
            runner.run_example(language, code)


def list_anchors(page):
    text = CODE_BLOCK.sub("", page.read_text("utf-8"))
    headings = re.findall(r"^#+ (.*)", text, re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_resolve(page):
    text = CODE_BLOCK.sub("", page.read_text("utf-8"))
    for name, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", text):
        target = page.parent / name if name else page
        assert target.exists(), name
        assert not anchor or anchor in list_anchors(target), f"{name}#{anchor}"
