"""Validate a built artifact against the source model and the dense baseline, on held-out speech."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from phoneprune_edge.common.progress import track_progress
from phoneprune_edge.evaluation.damage import transcribe_control
from phoneprune_edge.evaluation.held_out import ValidationSet
from phoneprune_edge.evaluation.latency import measure_latency, select_timed_clips
from phoneprune_edge.evaluation.verdict import (
    Hypotheses,
    combine_verdicts,
    list_changed_clips,
    validate_language,
)
from phoneprune_edge.phonetics.contrasts import ContrastTable
from phoneprune_edge.results.validation import ValidationReport
from phoneprune_runtime import Transcriber
from phoneprune_runtime.artifact.directories import get_directory_size
from phoneprune_runtime.audio.constants import SAMPLE_RATE, Samples
from phoneprune_runtime.decoding.options import GREEDY_WITHOUT_VAD

TextsByLanguage = dict[str, list[str]]  # one for each validation sample

_CHANGED_CLIP_COUNT = 5  # of each language


@dataclass(frozen=True)
class ReferenceHypotheses:
    """The texts of the models that a built artifact is compared with."""

    source: TextsByLanguage
    control: TextsByLanguage  # only of the languages that lack transcripts
    dense: TextsByLanguage


@dataclass(frozen=True)
class AccuracyValidator:
    validation_sets: Mapping[str, ValidationSet]
    references: ReferenceHypotheses
    dense_directory: Path
    contrast_tables: Mapping[str, ContrastTable]

    def validate(self, directory: Path, max_loss: float) -> ValidationReport:
        """Transcribe and time the artifact in `directory`, which may be the dense one itself."""
        transcriber, is_dense = Transcriber(directory), directory == self.dense_directory
        built_texts = self.references.dense
        if not is_dense:
            built_texts = transcribe_validation_sets(transcriber, self.validation_sets, "built")
        results, changed_clips = [], []
        for language, validation_set in self.validation_sets.items():
            hypotheses = Hypotheses(
                source=self.references.source[language],
                dense=self.references.dense[language],
                built=built_texts[language],
                control=self.references.control.get(language),
            )
            table = self.contrast_tables.get(language)
            if result := validate_language(language, validation_set, hypotheses, max_loss, table):
                results.append(result)
            changed = list_changed_clips(language, validation_set, hypotheses)
            changed_clips += changed[:_CHANGED_CLIP_COUNT]
        unchecked = set(transcriber.manifest.languages) - {result.language for result in results}
        verdicts = [result.verdict for result in results]
        if unchecked:
            verdicts.append("inconclusive")

        dense_latency = built_latency = None
        timed_seconds = 0.0
        if clips := select_timed_clips(self.validation_sets):
            models = [transcriber] if is_dense else [Transcriber(self.dense_directory), transcriber]
            latencies = measure_latency(clips, models)
            dense_latency, built_latency = latencies[0], latencies[-1]
            timed_seconds = sum(len(audio) for audio, _ in clips) / SAMPLE_RATE / len(clips)
        return ValidationReport(
            verdict=combine_verdicts(verdicts),
            max_loss=max_loss,
            languages=results,
            unchecked=sorted(unchecked),
            dense_size_bytes=get_directory_size(self.dense_directory),
            dense_ms=dense_latency,
            built_ms=built_latency,
            timed_seconds=timed_seconds,
            threads=transcriber.threads,
            changed=changed_clips,
        )


def transcribe_validation_sets(
    transcriber: Transcriber, validation_sets: Mapping[str, ValidationSet], model_name: str
) -> TextsByLanguage:
    """Transcribe every sample with the default options. `model_name` labels the progress bar."""
    return _map_samples(
        lambda audio, language: transcriber.transcribe(audio, language).text,
        validation_sets,
        model_name,
    )


def transcribe_with_source(
    source: Transcriber, validation_sets: Mapping[str, ValidationSet]
) -> tuple[TextsByLanguage, TextsByLanguage]:
    """Return `ReferenceHypotheses.source` and `.control`, from the float reference."""
    texts = _map_samples(
        lambda audio, language: source.transcribe(audio, language, **GREEDY_WITHOUT_VAD).text,
        validation_sets,
        "source",
    )
    untranscribed = {code: s for code, s in validation_sets.items() if not s.is_transcribed}
    return texts, _map_samples(partial(transcribe_control, source), untranscribed, "control")


def _map_samples(
    transcribe: Callable[[Samples, str], str],
    validation_sets: Mapping[str, ValidationSet],
    model_name: str,
) -> TextsByLanguage:
    texts = {}
    for language, validation_set in validation_sets.items():
        samples = track_progress(validation_set.samples, f"Validating {model_name} ({language})")
        texts[language] = [transcribe(sample.audio, language) for sample in samples]
    return texts
