"""Recognize a corpus's splits by name, and select those for calibration or for evaluation."""

import re
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from pathlib import Path

from phoneprune_edge.speech.clips import Clip

TRAIN, DEV, EVAL, TEST = "train", "dev", "eval", "test"
_SPLITS = (TRAIN, DEV, EVAL, TEST)  # from least to most held out
_SPLIT_BY_WORD = {
    **dict.fromkeys(("train", "training"), TRAIN),
    **dict.fromkeys(("dev", "devel", "development", "val", "valid", "validation"), DEV),
    **dict.fromkeys(("eval", "evaluation"), EVAL),
    **dict.fromkeys(("test", "testing", "holdout", "heldout"), TEST),
}
# A split's name remains unambiguous with one of these qualifiers: test-clean, train_manifest.
_GENERIC_WORDS = {"clean", "other", "manifest", "metadata", "set", "split", "data"}
_AMBIGUOUS_NAMES = ("dev", "val", "valid")  # also first names, or the opposite of "invalid"


@dataclass(frozen=True)
class Partition:
    """A part of a corpus that is selected or excluded as a whole, and read only if selected."""

    label: str  # for messages
    split: str | None
    scope: Path  # the directory or manifest whose splits are alternatives to each other
    read_clips: Callable[[], list[Clip]]


def parse_split(name: str) -> str | None:
    """Return the most held-out split that a word of `name` denotes, if any."""
    splits = (_SPLIT_BY_WORD[word] for word in _split_words(name) if word in _SPLIT_BY_WORD)
    return max(splits, key=_SPLITS.index, default=None)


def is_split_name(name: str) -> bool:
    """Return whether `name` is a split regardless of its siblings: `TEST`, not `test_user`."""
    if not parse_split(name) or name.lower() in _AMBIGUOUS_NAMES:
        return False
    is_numbered = re.search(r"\d", name) is not None  # test01 may be a speaker or a session
    qualifiers = _get_qualifiers(name)
    return _GENERIC_WORDS.issuperset(qualifiers) and (bool(qualifiers) or not is_numbered)


def classify_siblings(names: Collection[str]) -> dict[str, str]:
    """Return the split of each of these sibling directories that is one.

    A name that could be a speaker's, like `dev` or `test_user`, counts only if the siblings
    contrast a training split with a held-out one.
    """
    candidates = {name: split for name in names if (split := parse_split(name))}
    train = [name for name in candidates if candidates[name] == TRAIN]
    held_out = [name for name in candidates if candidates[name] != TRAIN]
    is_paired = not set(map(_get_qualifiers, train)).isdisjoint(map(_get_qualifiers, held_out))
    is_exhaustive = len(candidates) == len(names)
    if train and held_out and (is_paired or is_exhaustive or any(map(is_split_name, train))):
        return candidates
    return {name: split for name, split in candidates.items() if is_split_name(name)}


def classify_tables(stems: Collection[str]) -> dict[str, str]:
    """Apply `classify_siblings`, except that a table called `dev` or `val` is always a split."""
    return classify_siblings(stems) | {s: DEV for s in stems if s.lower() in _AMBIGUOUS_NAMES}


def classify_paths(directories: Collection[tuple[str, ...]]) -> dict[tuple[str, ...], str | None]:
    """Return the split of each directory, given as path components, from its outermost split."""
    children = defaultdict(set)
    for parts in directories:
        for depth, name in enumerate(parts):
            children[parts[:depth]].add(name)
    splits = {parent: classify_siblings(names) for parent, names in children.items()}

    def find_split(parts: tuple[str, ...]) -> str | None:
        path_splits = (splits[parts[:depth]].get(name) for depth, name in enumerate(parts))
        return next(filter(None, path_splits), None)

    return {parts: find_split(parts) for parts in directories}


def get_default_split(sibling_splits: Collection[str | None]) -> str | None:
    """Return the split of unassigned speech: `TRAIN` if a sibling is held out, else None."""
    return TRAIN if set(sibling_splits) - {TRAIN, None} else None


def select_partitions(partitions: Sequence[Partition], purpose: str | None) -> list[Partition]:
    """Return the partitions for calibration (`TRAIN`), for evaluation (`TEST`), or all (None)."""
    if purpose is None:
        return list(partitions)
    if purpose == TRAIN:
        preference = [TRAIN, DEV]
    else:
        has_held_out = any(partition.split not in (TRAIN, None) for partition in partitions)
        preference = [TEST, EVAL, DEV] if has_held_out else [TRAIN]
    available = {(partition.scope, partition.split) for partition in partitions}

    def choose_split(scope: Path) -> str | None:
        return next((split for split in preference if (scope, split) in available), None)

    return [p for p in partitions if p.split is None or p.split == choose_split(p.scope)]


def _split_words(name: str) -> list[str]:
    return re.findall(r"[^\W\d_]+", re.sub(r"(?<=[a-z])set\b", " set", name.lower()))


def _get_qualifiers(name: str) -> tuple[str, ...]:
    return tuple(word for word in _split_words(name) if word not in _SPLIT_BY_WORD)
