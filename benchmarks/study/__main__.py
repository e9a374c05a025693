"""Complete the study's missing runs, then write its tables and plots.

DATA contains calibration/{en,en-aligned,ko,ja} and test/{en-clean,ko,ja}.
"""

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from fnmatch import fnmatch
from pathlib import Path
from tempfile import TemporaryDirectory

import click

from benchmarks.command import run_benchmark
from benchmarks.scoring import list_references
from benchmarks.study.experiments import CALIBRATION_CORPORA, TEST_CORPORA, Run, list_runs
from benchmarks.study.report import write_report
from benchmarks.study.storage import Hypotheses, get_results_path, write_results
from phoneprune_edge.calibration.data import load_speech
from phoneprune_edge.calibration.statistics import CalibrationStatistics, open_statistics
from phoneprune_edge.common.progress import track_progress, write_line
from phoneprune_edge.compression.pipeline import compress_model
from phoneprune_edge.conversion.baseline import BaselineModel
from phoneprune_edge.conversion.convert import convert_checkpoint
from phoneprune_edge.conversion.source_model import SourceModel
from phoneprune_edge.evaluation.error_rates import count_errors
from phoneprune_edge.speech.clips import Clip
from phoneprune_edge.speech.corpus import read_corpora
from phoneprune_runtime import Transcriber
from phoneprune_runtime.inference.hardware import resolve_thread_count

# A collapsed model enters a repetition loop on every clip, which takes many times longer, so it is
# scored on a screening sample only.
_SCREENING_CLIP_COUNT = 12
_COLLAPSED_ERROR_RATE = 0.8


@click.command(help=__doc__)
@click.argument("data_directory", metavar="DATA", type=click.Path(exists=True, path_type=Path))
@click.option(
    "--results",
    "results_directory",
    type=Path,
    default="out/study",
    help="The directory of completed runs.",
)
@click.option(
    "--docs",
    "docs_directory",
    type=Path,
    default="docs/study",
    help="The output directory for tables and plots.",
)
@click.option(
    "--only",
    "patterns",
    multiple=True,
    default=["*"],
    help="A glob pattern of run names, such as 'base-obs-*'.",
)
def main(
    data_directory: Path, results_directory: Path, docs_directory: Path, patterns: tuple[str, ...]
) -> None:
    calibration_clips = read_corpora(
        [data_directory / "calibration" / name for name in CALIBRATION_CORPORA]
    )
    test_sets = {
        language: read_corpora([data_directory / "test" / name])
        for language, name in TEST_CORPORA.items()
    }
    results_directory.mkdir(parents=True, exist_ok=True)
    pending_runs = [
        run
        for run in list_runs()
        if any(fnmatch(run.name, pattern) for pattern in patterns)
        and not get_results_path(results_directory, run).exists()
    ]
    for model_size in sorted({run.model_size for run in pending_runs}):
        with _open_model_statistics(model_size, calibration_clips) as statistics:
            for run in pending_runs:
                if run.model_size == model_size:
                    write_line(run.name)
                    results = _execute_run(run, statistics, calibration_clips, test_sets)
                    write_results(get_results_path(results_directory, run), results)
    write_report(results_directory, test_sets, docs_directory)


@contextmanager
def _open_model_statistics(model_size: str, clips: list[Clip]) -> Iterator[CalibrationStatistics]:
    source = SourceModel(f"openai/whisper-{model_size}")
    with TemporaryDirectory() as scratch_directory:
        baseline = BaselineModel(source, Path(scratch_directory))
        with open_statistics(baseline, load_speech(clips)) as statistics:
            yield statistics


def _execute_run(
    run: Run,
    statistics: CalibrationStatistics,
    calibration_clips: list[Clip],
    test_sets: dict[str, list[Clip]],
) -> dict[str, Hypotheses]:
    """Build the artifact of `run`, and return its hypotheses by language."""
    with TemporaryDirectory() as scratch_directory:
        if run.config is None:
            artifact = statistics.baseline.directory
        else:
            artifact = Path(scratch_directory, "pruned")
            artifact.mkdir()
            checkpoint, _ = compress_model(statistics, run.config)
            convert_checkpoint(
                checkpoint, artifact, Path(scratch_directory), clips=calibration_clips
            )
        transcriber = Transcriber(artifact, threads=1)
        return {
            language: _transcribe_test_set(transcriber, clips, language)
            for language, clips in test_sets.items()
        }


def _transcribe_test_set(transcriber: Transcriber, clips: list[Clip], language: str) -> Hypotheses:
    def transcribe_clip(index: int) -> str:
        return transcriber.transcribe(clips[index].audio, language).text

    def transcribe_clips(indices: Sequence[int]) -> Hypotheses:
        with ThreadPoolExecutor(resolve_thread_count(None)) as pool:
            label = f"Transcribing ({language})"
            texts = track_progress(pool.map(transcribe_clip, indices), label, len(indices))
            return dict(zip(indices, texts, strict=True))

    stride = max(len(clips) // _SCREENING_CLIP_COUNT, 1)
    screening = transcribe_clips(range(0, len(clips), stride))
    errors = count_errors(list_references(clips[::stride]), list(screening.values()), language)
    if errors.compute_rate().value >= _COLLAPSED_ERROR_RATE:
        return screening
    remaining_indices = [index for index in range(len(clips)) if index not in screening]
    return screening | transcribe_clips(remaining_indices)


if __name__ == "__main__":
    run_benchmark(main)
