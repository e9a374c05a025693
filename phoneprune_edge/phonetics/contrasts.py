"""Per-language tables of phonemic contrasts, and the triphone patterns that define them."""

import tomllib
from collections.abc import Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, NamedTuple

from phoneprune_edge.common.text_files import read_text
from phoneprune_runtime.errors import InputError
from phoneprune_runtime.languages import normalize_language

_BUILT_IN_DIRECTORY = Path(__file__).parent / "data"
_WORD_BOUNDARY = "#"
_ROLES = ("target", "reference", "distractor")
_SECTIONS = ("phonemes", "classes", "contrasts")


class Triphone(NamedTuple):
    """A phone with its context inside one word. "#" is the word boundary."""

    left: str
    center: str
    right: str


@dataclass(frozen=True)
class Contrast:
    """Three triphone patterns, each of the form "before phone after"."""

    name: str
    target: str
    reference: str
    distractor: str


@dataclass(frozen=True)
class ContrastTable:
    phonemes: dict[str, str]  # by lowercase phone label
    classes: dict[str, list[str]]  # glob patterns of the members, by class name
    contrasts: list[Contrast]
    _symbol_cache: dict[str, set[str]] = field(default_factory=dict, repr=False, compare=False)

    def get_phoneme(self, label: str) -> str:
        """Return the phoneme of the longest listed prefix of `label`, or else `label` itself.

        Trailing marks, as for stress or length, are thus significant only if the table lists them.
        """
        prefixes = (label[:length].lower() for length in range(len(label), 0, -1))
        return next((self.phonemes[p] for p in prefixes if p in self.phonemes), label)

    def matches_pattern(self, pattern: str, triphone: Triphone) -> bool:
        """Return whether each phone matches one of the "|"-separated symbols at its position."""
        return all(
            not self._get_symbols(label).isdisjoint(alternatives.split("|"))
            for label, alternatives in zip(triphone, pattern.split(), strict=True)
        )

    def _get_symbols(self, label: str) -> set[str]:
        """Return the pattern symbols that match `label`: itself, its phoneme, its classes, "*"."""
        if label not in self._symbol_cache:
            spellings = (label, self.get_phoneme(label))
            class_names = {
                name
                for name, members in self.classes.items()
                if any(fnmatchcase(spelling, m) for spelling in spellings for m in members)
            }
            self._symbol_cache[label] = {"*", *spellings, *class_names}
        return self._symbol_cache[label]


def list_triphones(phones: Sequence[str]) -> list[Triphone]:
    """Return a triphone for each of one word's `phones`."""
    padded = (_WORD_BOUNDARY, *phones, _WORD_BOUNDARY)
    return [Triphone(padded[index], phone, padded[index + 2]) for index, phone in enumerate(phones)]


def load_contrast_tables(user_paths: Sequence[Path] = ()) -> dict[str, ContrastTable]:
    """Return the tables by language code.

    Each of `user_paths` extends the table of its language, and overrides entries of the same name.
    """
    sections_by_language: dict[str, dict[str, dict[str, Any]]] = {}
    for path in [*sorted(_BUILT_IN_DIRECTORY.glob("*.toml")), *user_paths]:
        document = _read_table_file(path)
        sections = sections_by_language.setdefault(normalize_language(document["language"]), {})
        for name in _SECTIONS:
            sections[name] = sections.get(name, {}) | document.get(name, {})
    return {language: _build_table(sections) for language, sections in sections_by_language.items()}


def _build_table(sections: dict[str, dict[str, Any]]) -> ContrastTable:
    phonemes = {}
    for phoneme, allophones in sections["phonemes"].items():
        for label in (phoneme, *allophones.split()):
            phonemes[label.lower()] = phoneme
    return ContrastTable(
        phonemes=phonemes,
        classes={name: members.split() for name, members in sections["classes"].items()},
        contrasts=[Contrast(name, **patterns) for name, patterns in sections["contrasts"].items()],
    )


def _read_table_file(path: Path) -> dict[str, Any]:
    if not path.is_file():
        raise InputError(f"{path} is not a file")
    try:
        document = tomllib.loads(read_text(path))
    except tomllib.TOMLDecodeError as error:
        raise InputError(f"{path} is not valid TOML: {error}") from error
    _validate_document(document, path)
    return document


def _validate_document(document: dict[str, Any], path: Path) -> None:
    if not isinstance(document.get("language"), str):
        raise InputError(f'{path} has no language key: begin it with a line like language = "de"')
    for name, section in document.items():
        if name != "language" and (name not in _SECTIONS or not isinstance(section, dict)):
            raise InputError(
                f"{path}: {name!r} is not a valid section; expected {', '.join(_SECTIONS)}"
            )
    for name, labels in (document.get("phonemes", {}) | document.get("classes", {})).items():
        if not isinstance(labels, str):
            raise InputError(
                f'{path}: {name} must be one string of labels like "a e i", got {labels!r}'
            )
    for name, patterns in document.get("contrasts", {}).items():
        if not isinstance(patterns, dict) or set(patterns) != set(_ROLES):
            raise InputError(f"{path}: contrast {name!r} must have exactly {', '.join(_ROLES)}")
        for role, pattern in patterns.items():
            if not isinstance(pattern, str) or len(pattern.split()) != 3:
                raise InputError(
                    f'{path}: the {role} of {name!r} must have the form "before phone after", '
                    f"got {pattern!r}"
                )
