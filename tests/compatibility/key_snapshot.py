"""The keys of every `--json` report and stored header, as dotted paths.

With PHONEPRUNE_UPDATE_SNAPSHOT=1 the test adds new keys to the snapshot. It never removes one.
"""

import json
from pathlib import Path

from click.testing import CliRunner

from phoneprune_edge.cli import cli
from phoneprune_edge.speech.bundled_data import read_sample_clips
from phoneprune_export.checkpoint_storage import load_checkpoint, save_checkpoint
from phoneprune_runtime.audio.reading import read_audio
from tests.compatibility.outputs import FORMAT_1
from tests.tiny_models import write_manifest

SNAPSHOT = Path(__file__).parent / "keys.json"
# Objects whose keys are data: the names of weights, blocks or languages.
_MAPPINGS = ("rounded", "units", "sizes", "minutes", "aligned", "languages")


def list_key_paths(value, parent=""):
    """Yield a path such as `check.languages[].verdict` for each key at any depth."""
    if isinstance(value, list):
        for item in value:
            yield from list_key_paths(item, f"{parent}[]")
    elif isinstance(value, dict):
        for key, item in value.items():
            name = "*" if parent.rpartition(".")[2] in _MAPPINGS else key
            path = f"{parent}.{name}".lstrip(".")
            yield path
            yield from list_key_paths(item, path)


def collect_keys(tiny_checkpoint, corpus, base_artifact, directory):
    """Run each command that reports, and return the key paths by report."""

    def invoke(*arguments, **options):
        result = CliRunner().invoke(cli, list(map(str, arguments)), **options)
        assert result.stdout, result.exception
        return result.stdout

    def run_report(*arguments):
        return json.loads(invoke(*arguments, "--json"))

    clip, built = read_sample_clips()[0], directory / "built"
    pruning = tiny_checkpoint, "--calibration", corpus, "--triplets", 3, "--sparsity", 0.4
    row = {"audio": str(clip.audio), "text": "a wrong transcript", "language": "en"}
    speech = write_manifest(directory, [row]) / "manifest.jsonl"
    pcm = (read_audio(clip.audio) * 32767).astype("<i2").tobytes()
    live = invoke("transcribe", base_artifact, "--live", "--format", "json", input=pcm)
    (saved := directory / "saved").mkdir()
    save_checkpoint(load_checkpoint(FORMAT_1 / "checkpoint"), saved)
    reports = {
        "build": run_report("build", *pruning, "--validation", speech, "-o", built),
        "prune": run_report("prune", *pruning, "-o", directory / "pruned"),
        "export": run_report("export", directory / "pruned", "-o", directory / "exported"),
        "align": run_report("align", speech, "-o", directory / "aligned"),
        "evaluate": run_report("evaluate", base_artifact, speech, "--baseline", built),
        "verify": run_report("verify", built, speech, "--source", base_artifact),
        "profile": run_report("profile", built, clip.audio, "--runs", 1),
        "inspect": run_report("inspect", built),
        "transcribe": json.loads(
            invoke("transcribe", base_artifact, clip.audio, "--format", "json")
        ),
        "transcribe --live": json.loads(live.splitlines()[-1]),
        "manifest.json": json.loads((built / "manifest.json").read_text()),
        "checkpoint.json": json.loads((saved / "checkpoint.json").read_text()),
    }
    return {name: sorted(set(list_key_paths(report))) for name, report in reports.items()}


def add_to_snapshot(keys):
    stored = json.loads(SNAPSHOT.read_text())
    merged = {name: sorted({*paths, *stored.get(name, [])}) for name, paths in keys.items()}
    SNAPSHOT.write_text(json.dumps(stored | merged, indent=1) + "\n")
