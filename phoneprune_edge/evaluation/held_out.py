"""Select and load the validation speech, which calibration never sees."""

import random
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import islice

from phoneprune_edge.results.validation import CALIBRATION_SPEAKERS, UNSEEN_SPEAKERS, SpeechOrigin
from phoneprune_edge.speech.clips import (
    Clip,
    estimate_duration,
    group_by_language,
    interleave_groups,
    read_clip,
    sort_by_recording,
)
from phoneprune_edge.speech.degradation import degrade_selected_clip
from phoneprune_edge.speech.utterances import Utterance, read_utterances
from phoneprune_runtime.audio.constants import Samples
from phoneprune_runtime.audio.stationarity import is_stationary

# Fractions of a language's audio. Only a first speaker may take the held-out part past the second.
_MIN_FRACTION, _MAX_FRACTION, _MAX_SINGLE_SPEAKER_FRACTION = 0.1, 0.2, 1 / 3
_MIN_CLIP_COUNT = 40  # if the fractions allow it
_MAX_HELD_OUT_SAMPLES, _MAX_EXPLICIT_SAMPLES = 100, 1000  # of each language


@dataclass(frozen=True)
class ValidationSample:
    name: str
    audio: Samples
    transcript: str | None
    degradation: str | None = None  # the name of the simulated one that `audio` went through


@dataclass(frozen=True)
class ValidationSet:
    """The validation speech of one language."""

    samples: list[ValidationSample]
    origin: SpeechOrigin

    @property
    def is_transcribed(self) -> bool:
        return all(sample.transcript is not None for sample in self.samples)


def hold_out_speakers(clips: Sequence[Clip]) -> list[Clip]:
    """Return all the clips of a few speakers, in each language that has enough labelled ones."""
    held_out: list[Clip] = []
    for language_clips in group_by_language(clips).values():
        if any(clip.speaker is None for clip in language_clips):
            continue
        sizes = _estimate_relative_durations(language_clips)
        total_size, held_out_size, clip_count = sum(sizes.values()), 0.0, 0
        for speaker_clips in _group_by_speaker(language_clips):
            if held_out_size >= _MIN_FRACTION * total_size and clip_count >= _MIN_CLIP_COUNT:
                break
            new_size = held_out_size + sum(sizes[clip] for clip in speaker_clips)
            max_fraction = _MAX_FRACTION if held_out_size else _MAX_SINGLE_SPEAKER_FRACTION
            if new_size <= total_size * max_fraction:
                held_out += speaker_clips
                held_out_size, clip_count = new_size, clip_count + len(speaker_clips)
    return held_out


def hold_out_utterances(
    utterances: Sequence[Utterance],
) -> tuple[list[Utterance], list[ValidationSample]]:
    """Split the last tenth off shuffled `utterances`, for when no speaker can be held out.

    A quarter of the held-out samples are degraded.
    """
    count = min(max(round(len(utterances) * _MIN_FRACTION), 1), _MAX_HELD_OUT_SAMPLES)
    samples = [_make_sample(utterance) for utterance in utterances[-count:]]
    return list(utterances[:-count]), _degrade_samples(samples)


def load_validation_sets(
    clips: Sequence[Clip], is_explicit: bool = False, calibration_clips: Sequence[Clip] = ()
) -> dict[str, ValidationSet]:
    """Read a sample of `clips` in each language, a larger one if the user named them explicitly.

    Unless `is_explicit`, a quarter of the samples are degraded. The speakers count as unseen unless
    one of their labels occurs in `calibration_clips`.
    """
    seen_speakers = {(c.language, c.speaker) for c in calibration_clips if c.speaker is not None}
    max_count = _MAX_EXPLICIT_SAMPLES if is_explicit else _MAX_HELD_OUT_SAMPLES
    sets = {}
    for language, language_clips in group_by_language(clips).items():
        is_seen = any((language, clip.speaker) in seen_speakers for clip in language_clips)
        if samples := _read_samples(language_clips, max_count):
            origin = CALIBRATION_SPEAKERS if is_seen else UNSEEN_SPEAKERS
            sets[language] = ValidationSet(
                samples if is_explicit else _degrade_samples(samples), origin
            )
    return sets


def _degrade_samples(samples: Sequence[ValidationSample]) -> list[ValidationSample]:
    results = []
    for index, sample in enumerate(samples):
        audio, degradation = degrade_selected_clip(sample.audio, index)
        name = f"{sample.name} ({degradation})" if degradation else sample.name
        results.append(replace(sample, name=name, audio=audio, degradation=degradation))
    return results


def _estimate_relative_durations(clips: Sequence[Clip]) -> dict[Clip, float]:
    """Return values proportional to the durations; file sizes serve if no clip is a segment."""
    if any(clip.is_segment for clip in clips):
        return {clip: estimate_duration(clip) for clip in clips}
    return {clip: clip.audio.stat().st_size for clip in clips}


def _read_samples(clips: Sequence[Clip], max_count: int) -> list[ValidationSample]:
    """Read the transcribed clips whole, or else any clips as utterances, round-robin by speaker."""
    transcribed = [clip for clip in clips if clip.text is not None]

    def read_clip_samples(clip: Clip) -> list[ValidationSample]:
        if transcribed:
            return [ValidationSample(clip.audio.name + clip.span_label, read_clip(clip), clip.text)]
        utterances = (u for u in read_utterances(clip) if not is_stationary(u.samples))
        return list(map(_make_sample, islice(utterances, max(max_count // len(clips), 1))))

    selected = list(islice(interleave_groups(_group_by_speaker(transcribed or clips)), max_count))
    samples = {clip: read_clip_samples(clip) for clip in sort_by_recording(selected)}
    return [sample for clip in selected for sample in samples[clip] if len(sample.audio)]


def _group_by_speaker(clips: Sequence[Clip]) -> list[list[Clip]]:
    """Return the speakers with the fewest clips first, so that a prefix has many speakers."""
    groups = defaultdict(list)
    for clip in random.Random(0).sample(clips, len(clips)):
        groups[clip.speaker].append(clip)
    return sorted(groups.values(), key=len)


def _make_sample(utterance: Utterance) -> ValidationSample:
    clip = utterance.clip
    if utterance.is_whole_clip:
        return ValidationSample(clip.audio.name + clip.span_label, utterance.samples, clip.text)
    name = f"{clip.audio.name} at {utterance.start_seconds:.0f} s"
    return ValidationSample(name, utterance.samples, transcript=None)
