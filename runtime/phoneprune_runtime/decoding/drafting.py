"""Propose the next tokens from a draft: an earlier transcript of nearly the same audio."""

from collections.abc import Sequence

# Each proposed token adds about 40% to a step's time, which is lost after a mismatch.
_MAX_PROPOSED_TOKENS = 7


def propose_tokens(draft_tokens: Sequence[int], tokens: Sequence[int]) -> list[int]:
    """Return what follows the last of `tokens` in `draft_tokens`; nothing if it does not occur.

    The occurrence with the nearest index is used, so proposals resume after a substitution,
    insertion or deletion.
    """
    starts = [index + 1 for index, token in enumerate(draft_tokens) if token == tokens[-1]]
    start = min(starts, key=lambda start: abs(start - len(tokens)), default=len(draft_tokens))
    return list(draft_tokens[start : start + _MAX_PROPOSED_TOKENS])
