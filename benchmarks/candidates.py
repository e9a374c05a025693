"""The models that a benchmark compares: artifacts, artifacts under another release, and peers."""

import json
import os
import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import phoneprune_runtime
from benchmarks.harness import Candidate
from benchmarks.peers import PEER_WORKER, Peer, prepare_peer
from phoneprune_edge.hosts.runner import HOST_RUNNERS, run_python_worker
from phoneprune_edge.hosts.worker import Job
from phoneprune_runtime import InputError
from phoneprune_runtime.artifact.manifest import ARTIFACT_FORMAT, read_manifest

ARTIFACT_SERIES = "ours"
RELEASE_SERIES = "ours, earlier release"
RELEASE_HELP = "An artifact to run with the runtime of DIR, another source tree of this project."


@dataclass(frozen=True)
class Identity:
    """What matches a candidate across runs and machines, and labels it in a plot."""

    series: str  # the runtime, such as "whisper.cpp"
    model: str  # such as "whisper-base"
    variant: str  # a peer's quantization, or the name of an artifact's directory


@dataclass(frozen=True)
class Entry:
    identity: Identity
    candidate: Candidate
    source_paths: Sequence[Path]  # the code on which its transcripts depend


def make_artifact_entry(artifact: Path) -> Entry:
    model = Path(read_manifest(artifact).source).name
    return Entry(
        Identity(ARTIFACT_SERIES, model, artifact.resolve().name),
        Candidate(f"ours, {'/'.join(artifact.parts[-2:])}", artifact, HOST_RUNNERS["python"]),
        source_paths=list(Path(phoneprune_runtime.__file__).parent.rglob("*.py")),
    )


def make_release_entry(argument: str) -> Entry:
    """Return the entry for `argument`, a source tree and an artifact joined by a colon."""
    source_tree, _, artifact_name = argument.partition(":")
    if not source_tree or not artifact_name:
        raise InputError(f"--release must be DIR:ARTIFACT, got {argument}")
    artifact = Path(artifact_name)
    package_directory = Path(source_tree).resolve() / "runtime" / "phoneprune_runtime"
    # Only the release can validate its artifact, whose format this runtime may not support.
    manifest_path = artifact / ARTIFACT_FORMAT.header_name
    for path in (package_directory / "__init__.py", manifest_path):
        if not path.is_file():
            raise InputError(f"--release {argument} requires {path}, which does not exist")
    model = Path(json.loads(manifest_path.read_bytes())["source"]).name
    label = f"release {package_directory.parents[1].name}, {'/'.join(artifact.parts[-2:])}"
    return Entry(
        Identity(RELEASE_SERIES, model, artifact.resolve().name),
        Candidate(label, artifact, partial(_run_release, package_directory)),
        source_paths=list(package_directory.rglob("*.py")),
    )


def make_peer_entry(peer: Peer, model: str) -> Entry:
    """Return the entry for `peer` with `model`, which this installs and converts if necessary."""
    model_name = Path(peer.fixed_model or model).name.removesuffix("-ONNX")
    series, _, variant = peer.label.rpartition(" ")
    return Entry(
        Identity(series, model_name, variant),
        Candidate(f"{model_name}, {peer.label}", prepare_peer(peer, model), peer.run_job),
        source_paths=[PEER_WORKER],
    )


def _run_release(package_directory: Path, job: Job) -> None:
    job = replace(job, runtime_options={"package_directory": package_directory})
    python_paths = filter(None, [str(package_directory.parent), os.environ.get("PYTHONPATH")])
    extra_env = {"PYTHONPATH": os.pathsep.join(python_paths)}
    run_python_worker([sys.executable], PEER_WORKER, "release", job, extra_env)
