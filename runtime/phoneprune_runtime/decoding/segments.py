"""Convert a hypothesis to words with timestamps, and group those into segments."""

import math
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from itertools import pairwise

import numpy as np

from phoneprune_runtime.artifact.vocabulary import Vocabulary
from phoneprune_runtime.audio.constants import SAMPLE_RATE
from phoneprune_runtime.decoding.hypothesis import Hypothesis
from phoneprune_runtime.decoding.utterance import Utterance
from phoneprune_runtime.decoding.word_splitting import split_words
from phoneprune_runtime.decoding.word_timestamps import compute_word_times

# Neither a title nor an initial ends a sentence.
_SENTENCE_END = re.compile(r"""(?!\s*([A-Z]|Mr|Mrs|Ms|Dr|St)\.$).*[.?!…。？！।؟]["'”’」』)]*$""")
_MAX_PAUSE_SECONDS = 1  # within a segment


@dataclass(frozen=True)
class Word:
    """A word, or in Japanese, Chinese and Thai a phrase.

    Attributes:
        start: The start time, in seconds from the start of the audio.
        end: The end time, in seconds.
        text: The word, with the space before it if there is one.
        confidence: The mean probability of its tokens.
    """

    start: float
    end: float
    text: str
    confidence: float


@dataclass(frozen=True)
class Segment:
    """A sentence, or the words between two pauses of a second or more.

    Attributes:
        start: The start time, in seconds from the start of the audio.
        end: The end time, in seconds.
        text: The concatenated text of `words`.
        confidence: The geometric mean probability of its tokens.
        words: The words, in order.
        tokens: Token ids in the artifact's vocabulary.
        no_speech: Whisper's no-speech probability for the segment's window.
        temperature: The temperature at which it was decoded.
        language: The spoken language, also in a translation.
        language_probability: The probability of `language` among the candidates; 1 if there was
            only one.
        token_logprobs: The log probability of each of `tokens`.
    """

    start: float
    end: float
    text: str
    confidence: float
    words: list[Word]
    tokens: list[int]
    no_speech: float
    temperature: float
    language: str = ""
    language_probability: float = 1
    token_logprobs: list[float] = field(default_factory=list)


def join_text(parts: Iterable[Segment | Word]) -> str:
    """Concatenate the text of `parts`, without surrounding whitespace."""
    return "".join(part.text for part in parts).strip()


def count_language_seconds(
    segments: Iterable[Segment], initial: Mapping[str, float] | None = None
) -> dict[str, float]:
    """Return how long each language is spoken in `segments`, added to `initial`."""
    language_seconds: dict[str, float] = defaultdict(float, initial or {})
    for segment in segments:
        language_seconds[segment.language] += segment.end - segment.start
    return language_seconds


def find_main_language(language_seconds: Mapping[str, float]) -> str | None:
    """Return the language that is spoken longest, or None if there is none."""
    return max(language_seconds, key=language_seconds.__getitem__, default=None)


def make_segments(
    utterance: Utterance,
    hypothesis: Hypothesis,
    vocabulary: Vocabulary,
    *,
    text_language: str,
    word_offset_seconds: float,
) -> list[Segment]:
    """Return the segments of `hypothesis`, with times from the start of the stream.

    `text_language` selects the word splitting, and in a translation is not the spoken language.
    """
    pieces = [vocabulary.get_piece(token) for token in hypothesis.tokens]
    # The joined text is split, since a character or a word may end within a token.
    texts, byte_boundaries = split_words(b"".join(pieces), text_language)
    if not texts:
        return []
    token_offsets = np.cumsum([0, *map(len, pieces)])
    # Fractional token indices. A token that contains a boundary counts for both of its words.
    boundaries = np.interp(byte_boundaries, token_offsets, np.arange(len(token_offsets)))
    word_tokens = [slice(math.floor(a), math.ceil(b)) for a, b in pairwise(boundaries.tolist())]

    window = utterance.window
    times = compute_word_times(window, hypothesis.attention, boundaries, word_offset_seconds)
    times = (times + window.start_sample / SAMPLE_RATE).round(3)
    probabilities = np.exp(hypothesis.step_logprobs).tolist()
    words = []
    for text, (start, end), tokens in zip(texts, times.tolist(), word_tokens, strict=True):
        confidence = sum(probabilities[tokens]) / (tokens.stop - tokens.start)
        words.append(Word(start, end, text, round(confidence, 3)))

    breaks = [i for i in range(1, len(words)) if _is_segment_break(words[i - 1], words[i])]
    segments = []
    for start, stop in pairwise([0, *breaks, len(words)]):
        segment_words = words[start:stop]
        logprobs = hypothesis.step_logprobs[word_tokens[start].start : word_tokens[stop - 1].stop]
        # A token that contains a segment boundary is listed in the later segment only.
        tokens = slice(math.floor(boundaries[start]), math.floor(boundaries[stop]))
        segments.append(
            Segment(
                start=segment_words[0].start,
                end=segment_words[-1].end,
                text="".join(word.text for word in segment_words),
                confidence=round(math.exp(sum(logprobs) / len(logprobs)), 3),
                words=segment_words,
                tokens=list(hypothesis.tokens[tokens]),
                no_speech=round(hypothesis.no_speech_prob, 3),
                temperature=hypothesis.task.temperature,
                language=utterance.language,
                language_probability=utterance.language_probability,
                token_logprobs=[round(value, 4) for value in hypothesis.step_logprobs[tokens]],
            )
        )
    return segments


def _is_segment_break(word: Word, next_word: Word) -> bool:
    return bool(_SENTENCE_END.match(word.text)) or next_word.start - word.end >= _MAX_PAUSE_SECONDS
