"""Word and phone alignments: read Praat TextGrids and TIMIT label files, and write TextGrids."""

import re
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from praatio import textgrid
from praatio.utilities.textgrid_io import parseTextgridStr

from phoneprune_edge.common.text_files import read_text
from phoneprune_runtime.errors import InputError, get_first_line

UNKNOWN_PHONE = "spn"  # Montreal Forced Aligner's label for an out-of-vocabulary word
_NON_SPEECH_LABELS = frozenset(
    {"", "sil", "sp", UNKNOWN_PHONE, "<unk>", "<eps>", "h#", "pau", "epi"}
)
_WORD_TIER_SUFFIX = re.compile(r"words?$")
_PHONE_TIER_SUFFIX = re.compile(r"phones?$")
_TIMIT_SAMPLE_RATE = 16_000
_TIMIT_TO_ARPABET = {
    "ax": "AH0", "ax-h": "AH0", "axr": "ER0", "ix": "IH0", "ux": "UW1", "el": "L", "em": "M",
    "en": "N", "eng": "NG", "nx": "N", "hv": "HH", "dx": "ɾ",
}  # fmt: skip
_TIMIT_AFFRICATE_BY_CLOSURE = {"t": "ch", "d": "jh"}
_TIMIT_GLOTTAL_STOP = "q"


@dataclass(frozen=True)
class Interval:
    start: float  # seconds
    end: float
    label: str


@dataclass(frozen=True)
class Word(Interval):
    phones: tuple[Interval, ...]


def shift_word(word: Word, offset_seconds: float) -> Word:
    """Return `word` with `offset_seconds` added to its times and to those of its phones."""
    phones = tuple(
        Interval(phone.start + offset_seconds, phone.end + offset_seconds, phone.label)
        for phone in word.phones
    )
    return Word(word.start + offset_seconds, word.end + offset_seconds, word.label, phones)


def read_alignment(path: Path) -> list[Word] | None:
    """Read a TextGrid or a TIMIT .phn file. Return None without both a word and a phone tier."""
    if path.suffix.lower() == ".phn":
        word_path = path.with_suffix(".WRD" if path.suffix.isupper() else ".wrd")
        return _attach_phones(_read_timit_intervals(word_path), _read_timit_phones(path))
    tiers = _read_tiers(path)
    words = []
    for name, phones in tiers.items():
        if not _PHONE_TIER_SUFFIX.search(name):
            continue
        # Each speaker of a conversation has a pair, like "ann - words" and "ann - phones".
        prefix = _PHONE_TIER_SUFFIX.sub("", name)
        for other_name, intervals in tiers.items():
            if other_name in (f"{prefix}word", f"{prefix}words"):
                words += _attach_phones(intervals, phones)
    return sorted(words, key=lambda word: word.start) or None


def read_transcript(path: Path) -> str:
    """Return a TextGrid's text. Without a word tier, each tier is one speaker's utterances."""
    tiers = _read_tiers(path)
    names = [name for name in tiers if _WORD_TIER_SUFFIX.search(name)]
    names = names or [name for name in tiers if not _PHONE_TIER_SUFFIX.search(name)]
    intervals = [interval for name in names for interval in tiers[name]]
    intervals.sort(key=lambda interval: interval.start)
    return " ".join(word for interval in intervals for word in interval.label.split())


def write_alignment(words: Sequence[Word], duration_seconds: float, path: Path) -> None:
    """Write a long-format TextGrid with the tiers "words" and "phones"."""
    grid = textgrid.Textgrid()
    tiers = {"words": words, "phones": [phone for word in words for phone in word.phones]}
    for name, intervals in tiers.items():
        entries = [(round(i.start, 6), round(i.end, 6), i.label) for i in intervals]
        grid.addTier(textgrid.IntervalTier(name, entries, 0, round(duration_seconds, 6)))
    grid.save(str(path), "long_textgrid", includeBlankSpaces=True)


def _read_tiers(path: Path) -> dict[str, list[Interval]]:
    """Return the speech intervals of each interval tier, by lowercase tier name."""
    # Older versions of Praat write a point's "time" where praatio expects "number".
    text = re.sub(r"(?m)^(\s*)time =", r"\1number =", read_text(path))
    tiers: dict[str, list[Interval]] = {}
    try:
        for tier in parseTextgridStr(text, includeEmptyIntervals=True)["tiers"]:
            if tier["class"] == "IntervalTier":
                tiers.setdefault(tier["name"].strip(' "').lower(), []).extend(
                    Interval(float(start), float(end), label.strip())
                    for start, end, label in tier["entries"]
                    if label.strip().lower() not in _NON_SPEECH_LABELS
                )
    except Exception as error:  # praatio raises arbitrary exception types for a malformed file
        raise InputError(
            f"{path} cannot be parsed as a TextGrid ({get_first_line(error)}): "
            "save it again from Praat as a text file, or remove it"
        ) from error
    return tiers


def _attach_phones(word_intervals: Sequence[Interval], phones: Sequence[Interval]) -> list[Word]:
    """Assign each phone to the word that contains its midpoint."""
    phones = sorted(phones, key=lambda phone: phone.start)
    midpoints = [(phone.start + phone.end) / 2 for phone in phones]
    words = []
    for word in word_intervals:
        first, stop = bisect_left(midpoints, word.start), bisect_left(midpoints, word.end)
        words.append(Word(word.start, word.end, word.label, tuple(phones[first:stop])))
    return words


def _read_timit_intervals(path: Path) -> list[Interval]:
    if not path.is_file():
        raise InputError(f"{path} does not exist: each TIMIT .phn file needs its .wrd file")
    try:
        rows = [line.split() for line in read_text(path).split("\n") if line.strip()]
        return [
            Interval(int(start) / _TIMIT_SAMPLE_RATE, int(end) / _TIMIT_SAMPLE_RATE, label)
            for start, end, label in rows
        ]
    except ValueError as error:
        raise InputError(f"each line of {path} must be: start sample, end sample, label") from error


def _read_timit_phones(path: Path) -> list[Interval]:
    """Return ARPAbet phones, with each stop closure merged into its release."""
    phones: list[Interval] = []
    expected_releases: tuple[str, ...] = ()
    for interval in _read_timit_intervals(path):
        timit_label = interval.label.lower()
        base_label = timit_label.removesuffix("cl")
        stress = "1" if base_label[0] in "aeiou" else ""  # TIMIT marks only reduced vowels
        label = _TIMIT_TO_ARPABET.get(timit_label, base_label.upper() + stress)
        if timit_label in expected_releases:
            phones[-1] = Interval(phones[-1].start, interval.end, label)
        elif timit_label not in _NON_SPEECH_LABELS and timit_label != _TIMIT_GLOTTAL_STOP:
            phones.append(replace(interval, label=label))
        is_closure = base_label != timit_label
        affricate = _TIMIT_AFFRICATE_BY_CLOSURE.get(base_label, base_label)
        expected_releases = (base_label, affricate) if is_closure else ()
    return phones
