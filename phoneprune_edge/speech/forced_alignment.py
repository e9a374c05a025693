"""Force-align utterances and long recordings, with an HMM trained on the same speech."""

import logging
import random
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise

import numpy as np
from rapidfuzz.distance import Levenshtein

from phoneprune_edge.common.progress import track_progress
from phoneprune_edge.phonetics.aligner import align_words, train_hmm
from phoneprune_edge.phonetics.alignment import Word, shift_word
from phoneprune_edge.phonetics.g2p import G2P_LANGUAGES, Pronunciation, run_g2p
from phoneprune_edge.phonetics.hmm import MonophoneHmm
from phoneprune_edge.speech.clips import Clip, sort_by_recording
from phoneprune_edge.speech.utterances import Utterance, preload_segments, read_utterances
from phoneprune_runtime import InputError, Transcriber
from phoneprune_runtime.audio.constants import SAMPLE_RATE

_MAX_TRAINING_SECONDS = 600
_logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class ClipAlignment:
    clip: Clip
    words: list[Word]  # timed from the start of the clip's file
    end_seconds: float


@dataclass(frozen=True)
class _UtteranceWithPhones:
    utterance: Utterance
    pronunciations: list[Pronunciation]


def align_utterances(utterances: Sequence[Utterance], texts: Sequence[str]) -> list[Utterance]:
    """Return one language's `utterances`, aligning each that has no words to its text."""
    if all(utterance.words is not None for utterance in utterances):
        return list(utterances)
    language = utterances[0].clip.language
    if language not in G2P_LANGUAGES:
        _logger.warning("No G2P for %s: its letters serve as its phones.", language)
    items = [
        _UtteranceWithPhones(utterance, run_g2p(text, language))
        for utterance, text in zip(utterances, texts, strict=True)
    ]
    hmm = _train_on_first_minutes(items)
    if hmm is None:
        return list(utterances)
    aligned = []
    for item in track_progress(items, f"Aligning ({language})"):
        utterance = item.utterance
        if utterance.words is None:
            words = align_words(utterance.samples, item.pronunciations, hmm)
            utterance = replace(utterance, words=words)
        aligned.append(utterance)
    return aligned


def align_clips(
    clips: Sequence[Clip], get_transcriber: Callable[[], Transcriber]
) -> Iterator[ClipAlignment]:
    """Yield the alignment of each of one language's `clips` that can be aligned.

    `get_transcriber` is called only for a clip that has no text or is longer than 30 s. Only the
    HMM's training audio stays in memory.
    """
    shuffled = random.Random(0).sample(clips, len(clips))
    preloaded = preload_segments(shuffled, _MAX_TRAINING_SECONDS)
    training_clips, training_seconds = {}, 0.0
    for clip in shuffled:
        if training_seconds >= _MAX_TRAINING_SECONDS:
            break
        items = _convert_clip_to_phones(clip, get_transcriber, preloaded.pop(clip, None))
        training_clips[clip] = items
        training_seconds += sum(item.utterance.duration_seconds for item in items)
    hmm = _train_on_first_minutes([item for items in training_clips.values() for item in items])
    if hmm is None:
        return
    for clip in track_progress(sort_by_recording(shuffled), f"Aligning ({clips[0].language})"):
        if clip in training_clips:
            items = training_clips.pop(clip)
        else:
            items = _convert_clip_to_phones(clip, get_transcriber)
        if words := _align_consecutive_utterances(items, hmm):
            duration_seconds = sum(item.utterance.duration_seconds for item in items)
            yield ClipAlignment(clip, words, clip.offset + duration_seconds)


def partition_words(
    words: Sequence[Pronunciation], hypotheses: Sequence[Sequence[Pronunciation]]
) -> list[list[Pronunciation]]:
    """Divide a long transcript's `words` among utterances, given each utterance's hypothesis.

    A Levenshtein alignment of the phones maps each utterance boundary into the transcript.
    """
    reference_phones = [phone for word in words for phone in word.phones]
    hypothesis_phones = [
        [p for word in hypothesis for p in word.phones] for hypothesis in hypotheses
    ]
    edits = Levenshtein.opcodes(
        [p for phones in hypothesis_phones for p in phones], reference_phones
    )
    boundaries = np.interp(
        list(accumulate(map(len, hypothesis_phones[:-1]))),
        [0, *(edit.src_end for edit in edits)],
        [0, *(edit.dest_end for edit in edits)],
    )
    word_lengths = np.array([len(word.phones) for word in words])
    split_indices = np.searchsorted(word_lengths.cumsum() - word_lengths / 2, boundaries)
    return [list(words[start:end]) for start, end in pairwise([0, *split_indices, len(words)])]


def _train_on_first_minutes(items: Sequence[_UtteranceWithPhones]) -> MonophoneHmm | None:
    end_samples = accumulate(len(item.utterance.samples) for item in items)
    count = sum(end <= _MAX_TRAINING_SECONDS * SAMPLE_RATE for end in end_samples)
    return train_hmm([(item.utterance.samples, item.pronunciations) for item in items[:count]])


def _align_consecutive_utterances(
    items: Sequence[_UtteranceWithPhones], hmm: MonophoneHmm
) -> list[Word]:
    """Return the words of all `items`, or none if any utterance with text cannot be aligned."""
    words = []
    for item in items:
        if item.pronunciations:
            aligned = align_words(item.utterance.samples, item.pronunciations, hmm)
            if not aligned:
                return []
            words += [shift_word(word, item.utterance.start_seconds) for word in aligned]
    return words


def _convert_clip_to_phones(
    clip: Clip,
    get_transcriber: Callable[[], Transcriber],
    preloaded: list[Utterance] | None = None,
) -> list[_UtteranceWithPhones]:
    utterances = preloaded or list(read_utterances(clip))
    if clip.text and len(utterances) <= 1:
        pronunciations = run_g2p(clip.text, clip.language)
        return [_UtteranceWithPhones(utterance, pronunciations) for utterance in utterances]
    transcriber = get_transcriber()
    if transcriber.manifest.special_tokens.always_translates and clip.language != "en":
        raise InputError(
            f"{clip.audio} needs a transcript in {clip.language}, but --model only translates: "
            "pass one that transcribes"
        )
    word_lists = [
        run_g2p(transcriber.transcribe(utterance.samples, clip.language).text, clip.language)
        for utterance in utterances
    ]
    if clip.text:
        word_lists = partition_words(run_g2p(clip.text, clip.language), word_lists)
    return list(map(_UtteranceWithPhones, utterances, word_lists))
