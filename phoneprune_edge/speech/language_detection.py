"""Spoken language identification for clips without a language label."""

import logging
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace
from itertools import islice

from phoneprune_edge.common.progress import track_progress
from phoneprune_edge.speech.clips import Clip, read_windows, sort_by_recording
from phoneprune_runtime import Transcriber
from phoneprune_runtime.audio.constants import SAMPLE_RATE, Samples
from phoneprune_runtime.languages import UNDETERMINED, parse_languages

_logger = logging.getLogger(__name__)

_MAX_WINDOWS_PER_CLIP = 20  # also limits one clip's contribution to its language's duration
_DETECTION_SAMPLES = 10 * SAMPLE_RATE
_MIN_LANGUAGE_FRACTION = 0.05  # of the audio; a rarer language is probably a detection error


def detect_languages(
    clips: Sequence[Clip], transcriber: Transcriber, requested_languages: Sequence[str] = ()
) -> list[Clip]:
    """Return `clips` with a detected language in place of `UNDETERMINED`.

    An unlabelled clip is dropped if it has no speech, or if its language is rare and appears
    neither in `requested_languages` nor in another clip's label.
    """
    detected: dict[Clip, str] = {}
    sample_counts: Counter[str] = Counter()
    unlabelled = sort_by_recording(clip for clip in clips if clip.language == UNDETERMINED)
    for clip in track_progress(unlabelled, "Detecting languages"):
        windows = list(islice(read_windows(clip), _MAX_WINDOWS_PER_CLIP))
        detected[clip] = _detect_language(windows, transcriber)
        sample_counts[detected[clip]] += sum(map(len, windows))
    min_sample_count = _MIN_LANGUAGE_FRACTION * sample_counts.total()
    accepted = {code for code, count in sample_counts.items() if count >= min_sample_count}
    accepted.update(parse_languages(requested_languages), (clip.language for clip in clips))
    accepted.discard(UNDETERMINED)
    _log_detections(detected.values(), accepted)
    labelled = (replace(clip, language=detected.get(clip, clip.language)) for clip in clips)
    return [clip for clip in labelled if clip.language in accepted]


def _detect_language(windows: list[Samples], transcriber: Transcriber) -> str:
    # Start in the middle, since recordings often begin with silence or music.
    for window in windows[len(windows) // 2 :] + windows:
        transcript = transcriber.transcribe(window[:_DETECTION_SAMPLES])
        if transcript.text and transcript.language:
            return transcript.language
    return UNDETERMINED


def _log_detections(languages: Iterable[str], accepted: Collection[str]) -> None:
    kept, dropped = [], []
    for code, clip_count in Counter(languages).most_common():
        if code in accepted:
            kept.append(f"{clip_count} {code}")
        else:
            dropped.append(f"{clip_count} {'without speech' if code == UNDETERMINED else code}")
    _logger.info("Clips by detected language: %s.", ", ".join(kept) or "none")
    if dropped:
        _logger.warning(
            "Excluded clips: %s. To keep a rare language, pass --language for each language.",
            ", ".join(dropped),
        )
