"""The results of a run as JSON, so that a plot can combine separate runs."""

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

import dacite

from benchmarks.candidates import Entry, Identity
from benchmarks.scoring import list_references
from phoneprune_edge.evaluation.error_rates import count_errors
from phoneprune_edge.speech.clips import Clip
from phoneprune_runtime import InputError
from phoneprune_runtime.artifact.directories import get_directory_size


@dataclass(frozen=True)
class Result:
    """One candidate on one test set."""

    identity: Identity
    set_name: str
    clip_count: int
    size_bytes: int
    error_percent: float
    latency_ms: float | None  # the mean; None if the run was not timed


def make_result(
    entry: Entry,
    set_name: str,
    clips: Sequence[Clip],
    hypotheses: Sequence[str],
    latency_ms: float | None = None,
) -> Result:
    errors = count_errors(list_references(clips), hypotheses, clips[0].language)
    return Result(
        identity=entry.identity,
        set_name=set_name,
        clip_count=len(clips),
        size_bytes=get_directory_size(entry.candidate.model_directory),
        error_percent=100 * errors.compute_rate().value,
        latency_ms=latency_ms,
    )


def write_results(results: Sequence[Result], path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps([asdict(result) for result in results], indent=1) + "\n")


def read_results(paths: Sequence[Path]) -> list[Result]:
    results = []
    for path in paths:
        try:
            results += [dacite.from_dict(Result, row) for row in json.loads(path.read_bytes())]
        except (OSError, ValueError, TypeError, dacite.DaciteError) as error:
            raise InputError(f"{path} is not a file that --save wrote: {error}") from error
    return results
