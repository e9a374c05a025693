"""Decide the language of each clip, and the languages of an artifact."""

import logging
import random
from collections.abc import Sequence
from pathlib import Path

from phoneprune_edge.conversion.baseline import BaselineModel
from phoneprune_edge.conversion.source_model import SourceModel
from phoneprune_edge.speech.clips import Clip, group_by_language
from phoneprune_edge.speech.corpus import fill_missing_language, read_corpora
from phoneprune_edge.speech.language_detection import detect_languages
from phoneprune_edge.speech.splits import TRAIN
from phoneprune_export.targets import Target
from phoneprune_runtime.languages import UNDETERMINED, parse_languages

_logger = logging.getLogger(__name__)


def read_labelled_clips(
    baseline: BaselineModel,
    paths: Sequence[Path],
    languages: Sequence[str],
    split: str = TRAIN,
    max_detected_clips: int = 1500,
    probe_clips: Sequence[Clip] | None = None,
) -> list[Clip]:
    """As `read_corpora`, with a configured or detected language for each unlabelled clip.

    Only detection exports `baseline`, with `probe_clips` or else these clips for its SmoothQuant
    and parity checks. It runs on a random `max_detected_clips` of the unlabelled clips, and the
    others are dropped.
    """
    clips = read_corpora(paths, languages, split)
    clips, candidates = apply_default_languages(baseline.source, clips, languages)
    unlabelled = [clip for clip in clips if clip.language == UNDETERMINED]
    if not unlabelled:
        return clips
    if len(unlabelled) > max_detected_clips:
        _logger.info(
            "Using a random %d of the %d clips that have no language label.",
            max_detected_clips,
            len(unlabelled),
        )
    sampled = random.Random(0).sample(unlabelled, min(len(unlabelled), max_detected_clips))
    clips = [clip for clip in clips if clip.language != UNDETERMINED] + sampled
    baseline.prepare(candidates, clips if probe_clips is None else probe_clips)
    return detect_languages(clips, baseline.create_transcriber(), candidates)


def apply_default_languages(
    source: SourceModel, clips: list[Clip], languages: Sequence[str]
) -> tuple[list[Clip], list[str]]:
    """Label clips with the language that `source` is configured for, unless `languages` has any.

    Return the clips, and the candidates for detecting the language of those still unlabelled.
    """
    requested = parse_languages(languages)
    unlabelled_count = sum(clip.language == UNDETERMINED for clip in clips)
    if requested or not unlabelled_count or not source.default_languages:
        return clips, requested
    defaults = source.default_languages
    _logger.info(
        "Using %s for %d clips that have no language label, as the configuration of %s sets.",
        " or ".join(defaults),
        unlabelled_count,
        source.name,
    )
    if len(defaults) == 1:
        clips = fill_missing_language(clips, defaults[0])
    return clips, defaults


def select_languages(
    source: SourceModel, languages: Sequence[str], clips: Sequence[Clip]
) -> list[str]:
    """Return an artifact's languages: `languages`, else those of `clips`, else those configured.

    An empty list stands for all that `source` supports.
    """
    if selected := parse_languages(languages) or list(group_by_language(clips)):
        return selected
    if source.default_languages:
        _logger.info(
            "Using the language that the configuration of %s sets: %s. --language overrides it.",
            source.name,
            ", ".join(source.default_languages),
        )
    return source.default_languages


def drop_unsupported_languages(languages: list[str], target: Target) -> list[str]:
    """Return the `languages` that `target` supports, and raise `InputError` if there is none."""
    supported = [code for code in languages if code not in target.unsupported_languages]
    if not supported:
        target.validate_languages(languages)
    if dropped := [code for code in languages if code not in supported]:
        _logger.warning("Excluding %s: %s.", ", ".join(dropped), target.unsupported_reason)
    if at_risk := [code for code in supported if code in target.at_risk_languages]:
        _logger.warning("In %s, %s.", ", ".join(at_risk), target.at_risk_warning)
    return supported
