"""Read the alignments that a benchmark cannot run without."""

from pathlib import Path

from phoneprune_edge.phonetics.alignment import Word, read_alignment
from phoneprune_runtime import InputError


def require_alignment(path: Path | None) -> list[Word]:
    """Return the words in `path`. Raise `InputError` if it is None or has no usable tiers."""
    words = read_alignment(path) if path else None
    if words is None:
        raise InputError(
            f"every clip must have a word and phone alignment, got {path}: run `align`"
        )
    return words
