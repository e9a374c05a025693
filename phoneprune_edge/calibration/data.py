"""Find and load each language's calibration speech, and split off the validation speech."""

import logging
import random
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from phoneprune_edge.common.progress import track_progress
from phoneprune_edge.conversion.baseline import BaselineModel
from phoneprune_edge.conversion.languages import read_labelled_clips, select_languages
from phoneprune_edge.evaluation.held_out import (
    ValidationSet,
    hold_out_speakers,
    hold_out_utterances,
    load_validation_sets,
)
from phoneprune_edge.results.validation import CALIBRATION_SPEAKERS, SYNTHETIC_SPEECH
from phoneprune_edge.speech.clips import Clip, group_by_language, remove_overlapping
from phoneprune_edge.speech.synthetic import load_synthetic_clips
from phoneprune_edge.speech.utterances import Utterance, preload_segments, read_utterances
from phoneprune_runtime.audio.stationarity import is_stationary
from phoneprune_runtime.errors import InputError
from phoneprune_runtime.languages import require_language, resolve_candidates

SpeechByLanguage = dict[str, list[Utterance]]

_MIN_MINUTES, _MAX_MINUTES = 3, 45  # of each language
_logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class CalibrationClips:
    clips: list[Clip]
    is_synthetic: bool


def find_calibration_clips(
    baseline: BaselineModel, paths: Sequence[Path], languages: Sequence[str]
) -> CalibrationClips:
    """Return the clips under `paths`, or the built-in speech if only English is needed.

    Raises `InputError` if a language has no clips, because pruning would destroy it.
    """
    supported = baseline.source.supported_languages
    requested = set(resolve_candidates(languages, supported))
    if len(supported) == 1:
        requested = set(supported)
    elif not paths:
        requested = set(select_languages(baseline.source, languages, clips=[]))
    if not paths and requested == {"en"}:
        return CalibrationClips(load_synthetic_clips(), is_synthetic=True)
    clips = read_labelled_clips(baseline, paths, sorted(requested))
    missing = requested - {require_language(code, supported) for code in group_by_language(clips)}
    if missing or not clips:
        codes = ", ".join(map(repr, sorted(missing)))
        subject = f"language {codes}" if missing else "this multilingual model"
        raise InputError(
            f"no calibration audio for {subject}: pass --calibration with speech in each language, "
            "or --language en alone for the built-in English speech, or skip pruning with "
            "`build --preset dense`"
        )
    return CalibrationClips(clips, is_synthetic=False)


def split_speech(
    calibration: CalibrationClips, validation_clips: Sequence[Clip]
) -> tuple[SpeechByLanguage, dict[str, ValidationSet]]:
    """Return disjoint calibration speech and validation sets, by language.

    A language is validated on its `validation_clips`, else on held-out speakers, else on held-out
    utterances.
    """
    clips = remove_overlapping(calibration.clips, validation_clips)
    if missing := set(group_by_language(calibration.clips)) - set(group_by_language(clips)):
        raise InputError(
            f"the validation speech includes all the {min(missing)} calibration speech"
        )
    if overlap_count := len(calibration.clips) - len(clips):
        _logger.warning(
            "Excluded from calibration: %d clips that overlap the validation speech.", overlap_count
        )
    sets = load_validation_sets(validation_clips, is_explicit=True, calibration_clips=clips)
    held_out_clips = []
    if not calibration.is_synthetic:
        held_out_clips = hold_out_speakers([clip for clip in clips if clip.language not in sets])
        sets |= load_validation_sets(held_out_clips)
    speech = load_speech(remove_overlapping(clips, held_out_clips))
    origin = SYNTHETIC_SPEECH if calibration.is_synthetic else CALIBRATION_SPEAKERS
    for language in set(speech) - set(sets):
        speech[language], samples = hold_out_utterances(speech[language])
        sets[language] = ValidationSet(samples, origin)
    return speech, {language: sets[language] for language in speech}


def load_speech(clips: Sequence[Clip]) -> SpeechByLanguage:
    """Read `clips` as shuffled utterances, up to a maximum duration for each language."""
    clips_by_language = group_by_language(clips)
    speech: SpeechByLanguage = {language: [] for language in sorted(clips_by_language)}
    minutes = dict.fromkeys(speech, 0.0)
    shuffled = random.Random(0).sample(clips, len(clips))
    preloaded = preload_segments(shuffled, 60 * _MAX_MINUTES)
    for clip in track_progress(shuffled, "Reading audio"):
        utterances = iter(preloaded.pop(clip, None) or read_utterances(clip))
        while minutes[clip.language] < _MAX_MINUTES and (utterance := next(utterances, None)):
            if not is_stationary(utterance.samples):  # silence or hum
                speech[clip.language].append(utterance)
                minutes[clip.language] += utterance.duration_seconds / 60
    for language, language_minutes in minutes.items():
        if language_minutes < _MIN_MINUTES:
            directory = clips_by_language[language][0].audio.parent
            raise InputError(
                f"calibration needs at least {_MIN_MINUTES} minutes of {language} speech besides "
                f"any held-out speakers, got {language_minutes:.1f} (in {directory}): give 20 or "
                f"more for good accuracy, or exclude {language} with --language"
            )
    return speech


def list_clips(speech: SpeechByLanguage) -> list[Clip]:
    """Return the distinct clips that the utterances of `speech` come from, in order."""
    clips = (utterance.clip for utterances in speech.values() for utterance in utterances)
    return list(dict.fromkeys(clips))
