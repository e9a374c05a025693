"""The stored results of a run: a JSON file of hypotheses, by language and test clip index."""

import json
from pathlib import Path

from benchmarks.study.experiments import Run

Hypotheses = dict[int, str]  # by the index of the clip in its test corpus


def get_results_path(results_directory: Path, run: Run) -> Path:
    return results_directory / f"{run.name}.json"


def write_results(path: Path, hypotheses_by_language: dict[str, Hypotheses]) -> None:
    """Write atomically, so that an interrupted run is repeated."""
    partial_path = path.with_suffix(".partial")
    partial_path.write_text(json.dumps(hypotheses_by_language))
    partial_path.replace(path)


def read_results(path: Path) -> dict[str, Hypotheses]:
    results = {}
    for language, hypotheses in json.loads(path.read_text()).items():
        results[language] = {int(index): text for index, text in hypotheses.items()}
    return results
