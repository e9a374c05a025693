"""Write the study's tables and plots from the completed runs."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import numpy as np
from matplotlib import rc_context
from matplotlib.figure import Figure

from benchmarks.scoring import list_references
from benchmarks.study.experiments import PAIRED_RUNS, SWEEPS, TABLES, TEST_CORPORA, Run, list_runs
from benchmarks.study.storage import Hypotheses, get_results_path, read_results
from phoneprune_edge.evaluation.comparison import PairedComparison, compute_mean_error_ratio
from phoneprune_edge.evaluation.contrast_errors import count_contrast_errors
from phoneprune_edge.evaluation.error_rates import ErrorCounts, count_errors, get_metric_name
from phoneprune_edge.phonetics.contrasts import load_contrast_tables
from phoneprune_edge.results.record import ConfidenceInterval
from phoneprune_edge.speech.clips import Clip

_PREAMBLE = (
    "# Study tables\n\n"
    "`make study` generates this page, and [the study](../study.md) gives the method and the "
    "conclusions.\n"
    "A cell holds the error rate in percent, then its ratio to `dense` with a 95% paired bootstrap "
    "interval.\n"
    "`dense` is the unpruned 8-bit artifact of the same checkpoint.\n"
    "† marks a model that pruning made unusable, which is scored on a sample of the clips."
)
_LANGUAGES = list(TEST_CORPORA)
_SERIES_SPACING = 0.08  # between the languages' error bars, in ticks

_ErrorKind = Literal["text", "contrast"]


@dataclass(frozen=True)
class _LanguageScore:
    """The errors of one run in one language."""

    clip_indices: list[int]  # sorted
    text_errors: ErrorCounts
    contrast_errors: ErrorCounts

    def get_errors(self, kind: _ErrorKind) -> ErrorCounts:
        return self.text_errors if kind == "text" else self.contrast_errors

    def select_errors(self, kind: _ErrorKind, clip_indices: list[int]) -> ErrorCounts:
        errors, rows = self.get_errors(kind), np.searchsorted(self.clip_indices, clip_indices)
        return ErrorCounts(errors.edits[rows], errors.lengths[rows])


_RunScore = dict[str, _LanguageScore]  # by language


def write_report(
    results_directory: Path, test_sets: dict[str, list[Clip]], docs_directory: Path
) -> None:
    """Write tables.md and sweeps.svg to `docs_directory`."""
    scores: dict[Run, _RunScore] = {}
    for run in list_runs():
        path = get_results_path(results_directory, run)
        if path.exists():
            scores[run] = {
                language: _score_hypotheses(hypotheses, test_sets[language], language)
                for language, hypotheses in read_results(path).items()
            }
    sections = [_PREAMBLE]
    for title, runs in TABLES.items():
        dense = next(iter(runs.values())).dense_run
        pairs = {label: (run, dense) for label, run in {"dense": dense, **runs}.items()}
        sections += [f"## {title}", _format_table(scores, pairs, show_rates=True)]
    paired_table = _format_table(scores, PAIRED_RUNS, show_rates=False)
    sections += ["## Paired comparisons", "Ratios alone.", paired_table]
    docs_directory.mkdir(parents=True, exist_ok=True)
    (docs_directory / "tables.md").write_text("\n\n".join(sections) + "\n", encoding="utf-8")
    with rc_context({"svg.hashsalt": "study", "svg.fonttype": "none"}):  # reproducible IDs
        _plot_sweeps(scores).savefig(docs_directory / "sweeps.svg", metadata={"Date": None})


def _score_hypotheses(hypotheses: Hypotheses, clips: list[Clip], language: str) -> _LanguageScore:
    indices = sorted(hypotheses)
    references = list_references([clips[index] for index in indices])
    texts = [hypotheses[index] for index in indices]
    contrast_table = load_contrast_tables()[language]
    return _LanguageScore(
        clip_indices=indices,
        text_errors=count_errors(references, texts, language),
        contrast_errors=count_contrast_errors(references, texts, language, contrast_table),
    )


def _compute_error_ratio(
    score: _RunScore, baseline: _RunScore, kind: _ErrorKind, languages: Sequence[str]
) -> ConfidenceInterval:
    """Return the mean over `languages`, on the clips that `score` covers."""
    comparisons = [
        PairedComparison(
            model=score[language].get_errors(kind),
            baseline=baseline[language].select_errors(kind, score[language].clip_indices),
        )
        for language in languages
    ]
    return compute_mean_error_ratio(comparisons)


def _format_table(
    scores: dict[Run, _RunScore], pairs: dict[str, tuple[Run, Run]], *, show_rates: bool
) -> str:
    """Return a Markdown table with a row for each pair of a run and its baseline."""
    header = ["", *(f"{language} {get_metric_name(language)}" for language in _LANGUAGES)]
    header += ["Mean ratio", f"Contrast errors ({' / '.join(_LANGUAGES)})"]
    rows = [header, ["---"] * len(header)]
    for label, (run, baseline) in pairs.items():
        if run in scores and baseline in scores:
            rows.append(_format_row(label, scores[run], scores[baseline], show_rates))
        else:
            rows.append([label, "not run"])
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def _format_row(label: str, score: _RunScore, baseline: _RunScore, show_rates: bool) -> list[str]:
    def format_cell(kind: _ErrorKind, languages: Sequence[str], *, with_rates: bool) -> str:
        parts = []
        if with_rates:
            rates = [score[language].get_errors(kind).compute_rate() for language in languages]
            parts.append(" / ".join(f"{100 * rate.value:.1f}" for rate in rates))
        if score is not baseline:
            parts.append(_compute_error_ratio(score, baseline, kind, languages).format(unit="x"))
        return ", ".join(parts)

    is_sampled = any(
        score[language].clip_indices != baseline[language].clip_indices for language in _LANGUAGES
    )
    return [
        f"{label} †" if is_sampled else label,
        *(format_cell("text", [language], with_rates=show_rates) for language in _LANGUAGES),
        format_cell("text", _LANGUAGES, with_rates=False),
        format_cell("contrast", _LANGUAGES, with_rates=show_rates),
    ]


def _plot_sweeps(scores: dict[Run, _RunScore]) -> Figure:
    figure = Figure((11, 3.4), layout="constrained")
    panels = figure.subplots(1, len(SWEEPS))
    for axes, (parameter, sweep) in zip(panels, SWEEPS.items(), strict=True):
        completed = {
            value: run for value, run in sweep.items() if run in scores and run.dense_run in scores
        }
        for index, language in enumerate(_LANGUAGES):
            ratios = [
                _compute_error_ratio(scores[run], scores[run.dense_run], "text", [language])
                for run in completed.values()
            ]
            lower_errors = [ratio.value - ratio.low for ratio in ratios]
            upper_errors = [ratio.high - ratio.value for ratio in ratios]
            axes.errorbar(
                np.arange(len(completed)) + _SERIES_SPACING * (index - 1),
                [ratio.value for ratio in ratios],
                yerr=[lower_errors, upper_errors],
                marker="o",
                label=language,
            )
        axes.axhline(1, color="grey", linewidth=0.8)
        axes.set_xticks(range(len(completed)), [f"{value:g}" for value in completed])
        axes.set_xlabel(parameter)
    panels[0].set_ylabel("error ÷ dense, 95% interval")
    panels[0].legend()
    figure.suptitle("whisper-base, one shot")
    return figure
