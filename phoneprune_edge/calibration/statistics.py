"""The statistics of one model on one set of speech, each computed on demand and cached."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import wraps
from typing import Any, TypeVar

from phoneprune_edge.calibration.cache import (
    StatisticsCache,
    TensorStore,
    compute_digest,
    open_cache,
)
from phoneprune_edge.calibration.covariance import compute_input_moments
from phoneprune_edge.calibration.data import SpeechByLanguage, list_clips
from phoneprune_edge.calibration.examples import (
    CalibrationExample,
    PseudoLabelledClip,
    build_examples,
    cut_short_clips,
    select_conversational_clips,
)
from phoneprune_edge.calibration.factors import KfacStore
from phoneprune_edge.calibration.focus import (
    FocusScore,
    compute_focus_scores,
    compute_published_focus_scores,
    cut_excerpts,
)
from phoneprune_edge.calibration.kfac import compute_kfac_factors
from phoneprune_edge.calibration.triplets import (
    Triplet,
    TripletConfig,
    sample_random_triplets,
    select_triplets,
)
from phoneprune_edge.common.progress import track_progress
from phoneprune_edge.conversion.baseline import BaselineModel
from phoneprune_edge.conversion.parity import read_probe_clips
from phoneprune_edge.model.hardware import create_calibration_model
from phoneprune_edge.model.probing import measure_activation_ranges
from phoneprune_edge.model.whisper import Whisper
from phoneprune_edge.phonetics.contrasts import load_contrast_tables
from phoneprune_edge.results.pruning import TripletReport
from phoneprune_edge.speech.forced_alignment import align_utterances
from phoneprune_edge.speech.utterances import Utterance
from phoneprune_export.checkpoint import Checkpoint
from phoneprune_export.transforms.padding_compression import PaddingCompression
from phoneprune_export.transforms.smoothquant import ChannelRange
from phoneprune_export.weight_names import list_block_matrices
from phoneprune_runtime.decoding.options import GREEDY_WITHOUT_VAD

_Method = TypeVar("_Method", bound=Callable[..., Any])


def _memoize(method: _Method) -> _Method:
    """Keep a method's results in its instance, so that they are freed with it."""

    @wraps(method)
    def get_result(self: "CalibrationStatistics", *arguments: object) -> object:
        key = (method.__name__, *arguments)
        if key not in self._results:
            self._results[key] = method(self, *arguments)
        return self._results[key]

    return get_result  # type: ignore[return-value]


@dataclass(frozen=True)
class CalibrationStatistics:
    """Everything that compression measures on speech.

    Attributes are free to read. A method may run the model over all the speech when it is first
    called; its result is then reused from memory or from `cache`.
    """

    checkpoint: Checkpoint  # the source model, with the languages of `speech`
    speech: SpeechByLanguage
    baseline: BaselineModel
    padding_compression: PaddingCompression  # the baseline's
    cache: StatisticsCache
    _results: dict[tuple[object, ...], object] = field(default_factory=dict, init=False)

    @property
    def matrix_names(self) -> list[str]:
        blocks = self.checkpoint.dimensions.blocks
        return [name for block in blocks for name in list_block_matrices(block)]

    @_memoize
    def compute_pseudo_labels(self) -> dict[str, list[PseudoLabelledClip]]:
        """Transcribe each language's utterances, then some extra clips, with the baseline."""
        clips = []
        for language, utterances in self.speech.items():
            audio = [utterance.samples for utterance in utterances]
            extra_audio = cut_short_clips(audio)
            if language == "en":
                extra_audio += select_conversational_clips(audio)
            clips += [(samples, language) for samples in audio + extra_audio]

        def transcribe_clips() -> Iterator[tuple[list[int], float]]:
            transcriber = self.baseline.create_transcriber()
            for samples, language in track_progress(clips, "Generating pseudo-labels"):
                transcript = transcriber.transcribe(samples, language, **GREEDY_WITHOUT_VAD)
                logprobs = (sum(segment.token_logprobs) for segment in transcript.segments)
                yield transcript.tokens, sum(logprobs)

        labels = self.cache.get_or_compute_json("pseudo-labels", lambda: list(transcribe_clips()))
        labelled: dict[str, list[PseudoLabelledClip]] = {language: [] for language in self.speech}
        for (samples, language), (tokens, sum_logprob) in zip(clips, labels, strict=True):
            labelled[language].append(PseudoLabelledClip(samples, tokens, sum_logprob))
        return labelled

    @_memoize
    def build_examples(self) -> list[CalibrationExample]:
        pseudo_labels = self.compute_pseudo_labels()
        return build_examples(pseudo_labels, self.checkpoint, self.padding_compression)

    def compute_conditions(self) -> list[str]:
        """Return the conditions that the examples cover."""

        def collect_conditions() -> list[str]:
            return sorted(set().union(*(example.conditions for example in self.build_examples())))

        return self.cache.get_or_compute_json("conditions", collect_conditions)

    def compute_kfac_factors(self) -> KfacStore:
        """Run the longest pass of a build, unless its result is cached."""
        store = self.cache.get_or_compute_tensors(
            "kfac", lambda: compute_kfac_factors(self._create_model(), self.build_examples())
        )
        return KfacStore(store)

    def compute_input_moments(self) -> TensorStore:
        """Return a store with each layer's `InputMoments`."""
        return self.cache.get_or_compute_tensors(
            "inputs", lambda: compute_input_moments(self._create_model(), self.build_examples())
        )

    @_memoize
    def measure_activation_ranges(self) -> dict[str, ChannelRange]:
        """Return the input ranges that SmoothQuant needs, from a few clips."""
        probes = read_probe_clips(list_clips(self.speech), list(self.speech))
        audio = [probe.samples for probe in probes]
        return measure_activation_ranges(Whisper(self.checkpoint), audio)

    def compute_focus_scores(
        self, config: TripletConfig | None, is_published_formula: bool = False
    ) -> TensorStore | None:
        """Return a store with each layer's `FocusScore`, or None if there are no triplets."""
        if config is None or not self.summarize_triplets(config).count:
            return None

        def compute_scores() -> Iterator[tuple[str, FocusScore]]:
            triplets, _ = self._select_triplets(config)
            excerpts = [
                cut_excerpts(triplet, self.checkpoint, self.padding_compression)
                for triplet in triplets
            ]
            if is_published_formula:
                return compute_published_focus_scores(self._create_model(), excerpts)
            kfac = self.compute_kfac_factors()
            input_means = {name: kfac.load_factors(name).input_mean for name in self.matrix_names}
            return compute_focus_scores(self._create_model(), excerpts, input_means)

        prefix = "published-focus" if is_published_formula else "focus"
        entry = f"{prefix}-{self.compute_triplet_key(config)}"
        return self.cache.get_or_compute_tensors(entry, compute_scores)

    def summarize_triplets(self, config: TripletConfig | None) -> TripletReport:
        if config is None:
            return TripletReport(0, 0, scarce_contrasts=[], languages_without_table=[])

        def summarize() -> dict[str, Any]:
            triplets, scarce_contrasts = self._select_triplets(config)
            tables = load_contrast_tables(config.contrast_paths)
            return TripletReport(
                count=len(triplets),
                minimal_pairs=sum(triplet.is_minimal_pair for triplet in triplets),
                scarce_contrasts=scarce_contrasts,
                languages_without_table=sorted(set(self.speech) - set(tables)),
            ).to_dict()

        entry = f"triplets-{self.compute_triplet_key(config)}"
        return TripletReport.from_dict(self.cache.get_or_compute_json(entry, summarize))

    @_memoize
    def compute_triplet_key(self, config: TripletConfig | None, /) -> str:
        """Return a digest of what the triplets depend on, besides the model and the audio."""
        if config is None:
            return "none"
        labels = [
            (utterance.clip.text, utterance.clip.speaker, utterance.words)
            for utterances in self.speech.values()
            for utterance in utterances
        ]
        tables = load_contrast_tables(config.contrast_paths)
        return compute_digest(tables, config.count, config.use_random_phones, *labels)

    def _create_model(self) -> Whisper:
        return create_calibration_model(self.checkpoint)

    def _select_triplets(self, config: TripletConfig) -> tuple[list[Triplet], list[str]]:
        tables = load_contrast_tables(config.contrast_paths)
        languages = sorted(set(self.speech) & set(tables))
        aligned_speech = {language: self._align_language(language) for language in languages}
        if config.use_random_phones:
            return sample_random_triplets(aligned_speech, tables, config.count), []
        return select_triplets(aligned_speech, tables, config.count)

    @_memoize
    def _align_language(self, language: str, /) -> list[Utterance]:
        """Force-align each utterance to its transcript, or else to its pseudo-label."""
        utterances, texts = self.speech[language], []
        pseudo_labels = self.compute_pseudo_labels()[language][: len(utterances)]
        for utterance, pseudo_label in zip(utterances, pseudo_labels, strict=True):
            transcript = utterance.clip.text if utterance.is_whole_clip else None
            texts.append(transcript or self.checkpoint.vocabulary.text(pseudo_label.tokens))
        return align_utterances(utterances, texts)


@contextmanager
def open_statistics(
    baseline: BaselineModel, speech: SpeechByLanguage
) -> Iterator[CalibrationStatistics]:
    """Export `baseline` if it is not exported yet, and lock the cache of its model and `speech`."""
    languages = list(speech)
    checkpoint = baseline.source.load_checkpoint(languages)
    padding_compression = baseline.prepare(languages, list_clips(speech))
    audio_parts = [
        part
        for language, utterances in speech.items()
        for utterance in utterances
        for part in (language, utterance.samples)
    ]
    key = compute_digest(
        *checkpoint.weights.values(),
        checkpoint.head_size,
        checkpoint.special_tokens,
        checkpoint.suppress_tokens,
        checkpoint.begin_suppress_tokens,
        checkpoint.alignment_heads,
        checkpoint.vocabulary.serialized,
        padding_compression.config,
        *audio_parts,
    )
    with open_cache(key) as cache:
        yield CalibrationStatistics(checkpoint, speech, baseline, padding_compression, cache)
