"""`verify`: run an artifact in its real host, and compare it with the source model."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path

from phoneprune_edge.common.progress import track_progress
from phoneprune_edge.conversion.float_reference import resolve_artifact
from phoneprune_edge.errors import OptionError, VerificationError
from phoneprune_edge.evaluation.comparison import compare_hypotheses
from phoneprune_edge.evaluation.damage import ClipTexts, find_gross_damage, transcribe_control
from phoneprune_edge.evaluation.error_rates import count_errors, get_metric_name
from phoneprune_edge.hosts import HOST_TARGETS
from phoneprune_edge.hosts.runner import HOST_RUNNERS, transcribe_in_host
from phoneprune_edge.results.artifact import ArtifactReport, read_artifact_report
from phoneprune_edge.results.evaluation import (
    HostDifference,
    LanguageVerification,
    VerificationReport,
)
from phoneprune_edge.speech.clips import Clip, read_clip
from phoneprune_edge.speech.corpus import read_corpora
from phoneprune_edge.speech.degradation import degrade_selected_clip
from phoneprune_edge.workflows import arguments
from phoneprune_edge.workflows.arguments import OneOrMoreLanguages, OneOrMorePaths, PathLike
from phoneprune_export.targets import TARGETS
from phoneprune_runtime import InputError, Transcriber
from phoneprune_runtime.audio.constants import SAMPLE_RATE, Samples
from phoneprune_runtime.audio.segmentation import iterate_windows
from phoneprune_runtime.decoding.options import GREEDY_WITHOUT_VAD
from phoneprune_runtime.languages import UNDETERMINED, require_language
from phoneprune_runtime.profiling import LatencySummary

_MAX_HOURS = 5  # the audio is held in memory
_MAX_DISAGREEMENT = 0.5  # far beyond what pruning does: the artifact is broken, or another model's
_CHANGED_CLIP_COUNT = 3
_logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class _Sample:
    clip: Clip
    language: str
    audio: Samples
    degradation: str | None
    host_inputs: list[Samples]  # the whole clip, or its windows
    source_text: str
    control_text: str  # the source's text, unless the control can change the result
    host_text: str = ""
    host_seconds: float = 0


def verify_artifact(
    artifact: PathLike,
    speech: OneOrMorePaths,
    *,
    source: PathLike | None = None,
    host: str | None = None,
    languages: OneOrMoreLanguages = (),
    threads: int | None = None,
    degrade: bool = False,
) -> VerificationReport:
    """Transcribe speech with an artifact in its host, and with the source model in float32.

    A host other than `python` is installed into the cache on first use, with pip or npm.

    Args:
        artifact: A directory that `build_artifact` or `export_artifact` wrote, for any target.
        speech: Up to five hours of audio directories, corpora or manifests.
        source: The checkpoint to compare with. By default, the hub model of the artifact.
        host: The runtime to load the artifact in. By default, the target's own.
        languages: Transcribe only these. By default, every language of `speech`.
        threads: The thread count. By default, the physical cores, at most 4.
        degrade: Pass a quarter of the clips through a simulated telephone line, lossy codec or
            noisy room, identically for the source and the host.

    Returns:
        The disagreement and the error rates in each language, and the clips that changed most.

    Raises:
        OptionError: An argument is invalid, or `host` cannot load the artifact's target.
        VerificationError: A language shows gross damage. Its `report` has the measurements.
        InputError: The artifact, the source, the speech or the host cannot be used.
    """
    directory = arguments.parse_path("artifact", artifact)
    speech_paths = arguments.parse_paths("speech", speech, is_required=True)
    codes = arguments.parse_language_codes(languages)
    thread_count = arguments.parse_thread_count(threads)
    degrade = arguments.parse_flag("degrade", degrade)
    manifest = read_artifact_report(directory)
    host_name = _select_host(host, manifest.target, directory)
    source_name = manifest.source if source is None else arguments.parse_model("source", source)
    if source is None and "/" not in source_name:
        raise InputError(
            f"{directory} was exported from a directory named {source_name}: give it as --source"
        )
    if not (clips := read_corpora(speech_paths, codes, split="test")):
        raise InputError(f"{speech_paths[0]} has no {'/'.join(codes) or 'listed'} clips")
    for language in {clip.language for clip in clips} - {UNDETERMINED}:
        require_language(language, manifest.languages)
    max_loss = manifest.check.max_loss if manifest.check else 0

    # The source is unloaded while the host runs, so that the two never share the memory.
    with resolve_artifact(source_name) as source_directory:
        samples = _transcribe_with_source(
            Transcriber(source_directory, thread_count), clips, manifest, degrade
        )
        samples, host_version = _transcribe_with_host(host_name, directory, samples, thread_count)
        results = []
        for language in sorted({sample.language for sample in samples}):
            group = [sample for sample in samples if sample.language == language]
            # A control can only excuse disagreement, so it runs only if damage shows without it.
            if _find_damage(group, max_loss) and not all(sample.clip.text for sample in group):
                group = _add_controls(Transcriber(source_directory, thread_count), group)
            results.append(_verify_language(group, max_loss))
    report = VerificationReport(
        manifest.target, host_version, source_name, results, _select_most_changed(samples)
    )
    if any(result.failure for result in results):
        raise VerificationError(report)
    return report


def _select_host(host: str | None, target: str, directory: Path) -> str:
    supported = [name for name, targets in HOST_TARGETS.items() if target in targets]
    if host is None:
        return supported[0]
    name = arguments.parse_choice("host", host, HOST_TARGETS)
    if name not in supported:
        raise OptionError(f"{directory} is for {target}, which {' or '.join(supported)} runs")
    return name


def _transcribe_with_source(
    source: Transcriber, clips: Sequence[Clip], manifest: ArtifactReport, degrade: bool
) -> list[_Sample]:
    samples, total_sample_count = [], 0
    default_language = manifest.languages[0] if len(manifest.languages) == 1 else None
    # Other projects' hosts take at most 30 s.
    takes_long_audio = TARGETS[manifest.target].has_native_interface
    for index, clip in enumerate(track_progress(clips, "Transcribing with the source")):
        audio, degradation = read_clip(clip), None
        if degrade:
            audio, degradation = degrade_selected_clip(audio, index)
        total_sample_count += len(audio)
        if total_sample_count > _MAX_HOURS * 3600 * SAMPLE_RATE:
            raise InputError(f"verify takes at most {_MAX_HOURS} hours of speech")
        language = default_language if clip.language == UNDETERMINED else clip.language
        transcript = source.transcribe(audio, language, **GREEDY_WITHOUT_VAD)
        if not transcript.text:  # hosts differ in how they treat silence
            continue
        if transcript.language not in manifest.languages:
            raise InputError(
                f"the detected language of {clip.audio} is {transcript.language}, which the "
                "artifact lacks: pass --language"
            )
        inputs = [audio] if takes_long_audio else list(iterate_windows(audio))
        text = transcript.text
        samples.append(_Sample(clip, transcript.language, audio, degradation, inputs, text, text))
    if not samples:
        raise InputError("the source model finds no speech in these clips")
    return samples


def _transcribe_with_host(
    host_name: str, directory: Path, samples: list[_Sample], thread_count: int
) -> tuple[list[_Sample], str]:
    """Return `samples` with the host's text and time, and the host's version."""
    _logger.info("Running %s.", host_name)
    utterances = [(audio, sample.language) for sample in samples for audio in sample.host_inputs]
    result = transcribe_in_host(HOST_RUNNERS[host_name], directory, utterances, thread_count)
    texts, latencies = iter(result.texts), iter(result.latencies_seconds)
    completed = [
        replace(
            sample,
            host_text=" ".join(islice(texts, len(sample.host_inputs))),
            host_seconds=sum(islice(latencies, len(sample.host_inputs))),
        )
        for sample in samples
    ]
    return completed, result.version


def _add_controls(source: Transcriber, samples: list[_Sample]) -> list[_Sample]:
    completed = []
    for sample in track_progress(samples, "Transcribing the control"):
        if not sample.clip.text:
            control_text = transcribe_control(source, sample.audio, sample.language)
            sample = replace(sample, control_text=control_text)
        completed.append(sample)
    return completed


def _find_damage(samples: list[_Sample], max_loss: float) -> str | None:
    clips = [
        ClipTexts(
            sample.clip.text or None, sample.source_text, sample.control_text, sample.host_text
        )
        for sample in samples
    ]
    return find_gross_damage(clips, samples[0].language, max_loss)


def _verify_language(samples: list[_Sample], max_loss: float) -> LanguageVerification:
    language = samples[0].language
    changes = count_errors(
        [s.source_text for s in samples], [s.host_text for s in samples], language
    )
    transcribed = [sample for sample in samples if sample.clip.text]
    comparison = compare_hypotheses(
        references=[sample.clip.text or "" for sample in transcribed],
        model_hypotheses=[sample.host_text for sample in transcribed],
        baseline_hypotheses=[sample.source_text for sample in transcribed],
        language=language,
    )
    disagreement, failure = changes.compute_rate(), _find_damage(samples, max_loss)
    if not failure and disagreement.value > _MAX_DISAGREEMENT:
        failure = (
            f"{disagreement.value:.0%} disagreement, over the limit of {_MAX_DISAGREEMENT:.0%}"
        )
    return LanguageVerification(
        language=language,
        metric=get_metric_name(language),
        clips=len(samples),
        same_texts=int((changes.edits == 0).sum()),
        disagreement=disagreement,
        latency_ms=LatencySummary.from_seconds([sample.host_seconds for sample in samples]),
        source_error=comparison.baseline_rate if comparison else None,
        error=comparison.model_rate if comparison else None,
        error_ratio=comparison.error_ratio if comparison else None,
        failure=failure,
        degraded_clips=sum(sample.degradation is not None for sample in samples),
    )


def _select_most_changed(samples: list[_Sample]) -> list[HostDifference]:
    def count_edits(sample: _Sample) -> int:
        return int(count_errors([sample.source_text], [sample.host_text], sample.language).edits[0])

    most_changed = sorted(samples, key=count_edits, reverse=True)[:_CHANGED_CLIP_COUNT]
    return [
        HostDifference(str(sample.clip.audio), sample.source_text, sample.host_text)
        for sample in most_changed
        if count_edits(sample)
    ]
