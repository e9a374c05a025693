"""Detect a repetition loop: a token sequence that ends with one phrase repeated many times."""

from collections.abc import Sequence

_MAX_PERIOD_TOKENS = 48
_MIN_REPETITIONS = 3
_MIN_LOOP_TOKENS = 24


def find_repetition_period(tokens: Sequence[int]) -> int | None:
    """Return the length of the phrase that repeats at the end of `tokens`, or None if none does."""
    for period in range(1, min(_MAX_PERIOD_TOKENS, len(tokens) // _MIN_REPETITIONS) + 1):
        if tokens[-1] != tokens[-1 - period]:
            continue
        length = max(period * _MIN_REPETITIONS, _MIN_LOOP_TOKENS)
        if length <= len(tokens) and tokens[-length:-period] == tokens[period - length :]:
            return period
    return None


def find_repetition_start(tokens: Sequence[int]) -> int:
    """Return the index after the repeated phrase's first occurrence, or else `len(tokens)`."""
    period = find_repetition_period(tokens)
    index = len(tokens)
    while period and index > period and tokens[index - 1] == tokens[index - 1 - period]:
        index -= 1
    return index
