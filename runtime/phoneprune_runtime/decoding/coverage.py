"""Find the speech in a window that no token covers. Frames are VAD frames unless named otherwise.

Whisper may end early or skip a sentence. No token's cross-attention then peaks in that speech.
A token's anchor is the frame of its attention peak, constrained to follow the token order.
"""

import re
from dataclasses import dataclass
from itertools import groupby, pairwise

import numpy as np
from numpy.typing import NDArray

from phoneprune_runtime.artifact.vocabulary import Vocabulary
from phoneprune_runtime.audio.constants import SAMPLES_PER_ENCODER_FRAME
from phoneprune_runtime.audio.phrases import accumulate_speech_seconds, find_phrase_boundaries
from phoneprune_runtime.audio.segmentation import Window
from phoneprune_runtime.audio.vad import VAD_FRAME_SAMPLES
from phoneprune_runtime.decoding.hypothesis import Hypothesis
from phoneprune_runtime.decoding.no_speech import has_certain_speech

_MIN_PAUSE_SECONDS = 0.2
_MIN_PHRASE_SECONDS = 0.3  # of speech
_MAX_GAP_SECONDS = 1.2  # of speech between two anchors; one token can be a long word
_SECONDS_PER_DIGIT = 0.45  # a number is spoken as many words, and often with a unit
_MAX_ANCHOR_SHIFT_ENCODER_FRAMES = 25  # between a token's anchor and its unconstrained peak
_MIN_ALIGNED_FRACTION = 0.75  # of the tokens, within that shift
_MAX_MISALIGNED_TOKENS = 2  # at the start of a sentence that follows skipped speech
_MIN_SPLIT_SECONDS = 2  # of uncovered speech, to justify a split where there is no pause
_SPLIT_SEARCH_FRAMES = 40
_DIGIT = re.compile(rb"\d")


@dataclass(frozen=True)
class Region:
    """Consecutive phrases of a window, and the tokens that were decoded for them."""

    frames: slice
    tokens: slice
    gap: slice | None  # the longest run of speech without an anchor; None if the region is covered


@dataclass(frozen=True)
class _Phrase:
    frames: slice
    gap: slice | None  # as in `Region`


@dataclass(frozen=True)
class _Alignment:
    """The positions of a hypothesis's spoken tokens in its window."""

    window: Window
    pieces: list[bytes]  # of every token
    spoken_indices: list[int]  # the indices of the spoken tokens
    anchors: NDArray[np.int64]  # one frame for each spoken token
    is_reliable: bool  # whether most anchors are near the unconstrained attention peaks
    cumulative_speech: NDArray[np.float64]  # as `accumulate_speech_seconds`, without numbers


def find_regions(window: Window, hypothesis: Hypothesis, vocabulary: Vocabulary) -> list[Region]:
    """Partition the window's frames and tokens into covered and uncovered regions, in order.

    The whole window is one region if the alignment is unreliable, as when one transcript attends
    to two copies of a sentence.
    """
    alignment = _align_tokens(window, hypothesis, vocabulary)
    boundaries = find_phrase_boundaries(window, _MIN_PAUSE_SECONDS, _MIN_PHRASE_SECONDS)
    phrases = [
        _Phrase(slice(start, stop), _find_gap(alignment, start, stop))
        for start, stop in pairwise(boundaries)
    ]

    def is_covered(phrase: _Phrase) -> bool:
        return alignment.is_reliable and phrase.gap is None

    regions = []
    start_token = 0
    for _, group in groupby(phrases, is_covered):
        run = list(group)
        frames = slice(run[0].frames.start, run[-1].frames.stop)
        gaps = [phrase.gap for phrase in run if phrase.gap]
        longest_gap = max(gaps, key=lambda gap: gap.stop - gap.start, default=None)
        stop_token = max(_find_token_boundary(alignment, frames.stop, start_token), start_token)
        regions.append(Region(frames, slice(start_token, stop_token), longest_gap))
        start_token = stop_token
    return regions


def find_split_frame(window: Window, gap: slice) -> int | None:
    """Return the frame at which to split a window that is uncovered as a whole, if there is one.

    That is the longest pause, or else the quietest frame near the inner edge of a long `gap`.
    """
    boundaries = find_phrase_boundaries(
        window, _MIN_PAUSE_SECONDS, _MIN_PHRASE_SECONDS, max_phrases=2
    )
    if len(boundaries) > 2:
        return boundaries[1]
    cumulative_speech = accumulate_speech_seconds(window)
    if cumulative_speech[gap.stop] - cumulative_speech[gap.start] < _MIN_SPLIT_SECONDS:
        return None
    complete_frame_count = len(window.samples) // VAD_FRAME_SAMPLES
    if gap.start == 0 and gap.stop == window.frame_count:
        edge = complete_frame_count // 2
    else:
        edge = min(gap.start, gap.stop, key=lambda frame: abs(frame - complete_frame_count / 2))
    search_start = max(edge - _SPLIT_SEARCH_FRAMES // 4, 0)
    search_start = min(search_start, complete_frame_count - _SPLIT_SEARCH_FRAMES)
    return window.find_best_pause(search_start, search_start + _SPLIT_SEARCH_FRAMES)


def align_peaks(attention: NDArray[np.floating]) -> NDArray[np.int64]:
    """Return one encoder frame for each token, by Viterbi search over [tokens, encoder frames].

    The frames are in non-decreasing order, and maximize the sum of the tokens' attention.
    """
    totals = attention.copy()
    for index in range(1, len(totals)):
        totals[index] += np.maximum.accumulate(totals[index - 1])
    frames = np.empty(len(totals), np.int64)
    frame_limit = attention.shape[1]
    for index in reversed(range(len(totals))):
        frames[index] = totals[index, :frame_limit].argmax()
        frame_limit = frames[index] + 1
    return frames


def _align_tokens(window: Window, hypothesis: Hypothesis, vocabulary: Vocabulary) -> _Alignment:
    pieces = [vocabulary.get_piece(token) for token in hypothesis.tokens]
    # Punctuation is not spoken, and often attends to the sentence that follows.
    spoken_indices = [index for index, piece in enumerate(pieces) if _is_spoken(piece)]
    encoder_frame_count = len(window.samples) // SAMPLES_PER_ENCODER_FRAME + 1
    attention = hypothesis.attention[spoken_indices, :encoder_frame_count]
    encoder_frames = align_peaks(attention)
    shifts = abs(encoder_frames - attention.argmax(axis=1))
    aligned_count = (shifts <= _MAX_ANCHOR_SHIFT_ENCODER_FRAMES).sum()
    anchors = encoder_frames * SAMPLES_PER_ENCODER_FRAME // VAD_FRAME_SAMPLES
    anchors = anchors.clip(max=window.frame_count - 1)
    return _Alignment(
        window=window,
        pieces=pieces,
        spoken_indices=spoken_indices,
        anchors=anchors,
        is_reliable=bool(aligned_count >= _MIN_ALIGNED_FRACTION * len(anchors)),
        cumulative_speech=_accumulate_without_numbers(window, pieces, spoken_indices, anchors),
    )


def _accumulate_without_numbers(
    window: Window, pieces: list[bytes], spoken_indices: list[int], anchors: NDArray[np.int64]
) -> NDArray[np.float64]:
    """Return `accumulate_speech_seconds`, without the speech around the anchors of numbers."""
    cumulative_speech = accumulate_speech_seconds(window)
    speech_seconds = np.diff(cumulative_speech)
    word_indices = np.cumsum([_starts_word(piece) for piece in pieces], dtype=np.int64)
    digit_counts = np.bincount(word_indices, [len(_DIGIT.findall(piece)) for piece in pieces])
    for index, anchor in zip(spoken_indices, anchors, strict=True):
        if digit_count := digit_counts[word_indices[index]]:
            distances = abs(cumulative_speech[:-1] - cumulative_speech[anchor])
            speech_seconds[distances <= _SECONDS_PER_DIGIT * (digit_count + 1)] = 0
    return np.append(0, speech_seconds.cumsum())


def _find_gap(alignment: _Alignment, start: int, stop: int) -> slice | None:
    """Return a phrase's longest run of speech without an anchor, if words must be missing there."""
    anchors = alignment.anchors[(start <= alignment.anchors) & (alignment.anchors < stop)]
    edges = [start, *anchors.tolist(), stop]
    gap_seconds = np.diff(alignment.cumulative_speech[edges])
    # A breath or a click between two pauses can be mistaken for a short phrase.
    is_skipped_word = not len(anchors) and has_certain_speech(
        alignment.window.select(slice(start, stop))
    )
    if gap_seconds.max() < (_MIN_PHRASE_SECONDS if is_skipped_word else _MAX_GAP_SECONDS):
        return None
    longest = gap_seconds.argmax()
    return slice(edges[longest], edges[longest + 1])


def _find_token_boundary(alignment: _Alignment, frame: int, start_token: int) -> int:
    """Return the index of the first token that is spoken after `frame`, from `start_token` on."""
    pieces = alignment.pieces
    anchor_index = int(np.searchsorted(alignment.anchors, frame))
    if anchor_index == len(alignment.anchors):
        return len(pieces)
    token_index = alignment.spoken_indices[anchor_index]
    while token_index and not _starts_word(pieces[token_index]):
        token_index -= 1
    # After a skip, a sentence's first tokens may still attend to the speech that was skipped.
    leading = pieces[start_token:token_index]
    starts_sentence = start_token == 0 or not _is_spoken(pieces[start_token - 1])
    if starts_sentence and len(leading) <= _MAX_MISALIGNED_TOKENS and all(map(_is_spoken, leading)):
        anchors = alignment.anchors[anchor_index - len(leading) : anchor_index + 1]
        if np.diff(alignment.cumulative_speech[anchors]).max(initial=0) >= _MAX_GAP_SECONDS:
            return start_token
    return token_index


def _is_spoken(piece: bytes) -> bool:
    """Return whether `piece` has a letter, a digit or part of a multibyte character."""
    text = piece.decode(errors="replace")
    return any(character.isalnum() or character == "\ufffd" for character in text)


def _starts_word(piece: bytes) -> bool:
    """Return whether `piece` starts with a space or with a character of three or more bytes.

    Scripts without spaces have such characters, and each of them may start a word.
    """
    return piece[:1].isspace() or piece[:1] >= b"\xe0"
