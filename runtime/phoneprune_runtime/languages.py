"""Normalize language codes and names, and validate them against a model's languages."""

import re
import unicodedata
from collections.abc import Iterable, Sequence
from functools import cache
from pathlib import Path

from phoneprune_runtime.errors import InputError

LanguageRequest = str | Sequence[str] | None  # one language, several candidates, or any

UNDETERMINED = "und"  # ISO 639's code for an undetermined language
UNSPACED_LANGUAGES = frozenset({"bo", "ja", "km", "lo", "my", "th", "yue", "zh"})
_ALIAS_TABLE_PATH = Path(__file__).parent / "data" / "languages.csv"
_MAX_ALIAS_LENGTH = 64  # bounds the number of prefixes to look up


def normalize_language(name: str) -> str:
    """Return Whisper's code for a code, locale or name: `en` for `en-US`, `eng` and `English`.

    `auto` gives `UNDETERMINED`. An unknown language gives its first subtag in lower case.
    """
    name = unicodedata.normalize("NFC", name).casefold().strip(" \t\n<|>").replace("_", "-")
    aliases = _load_aliases()
    separators = [match.start() for match in re.finditer(r"[-,( ]", name[:_MAX_ALIAS_LENGTH])]
    prefixes = [name, *(name[:index] for index in reversed(separators))]  # the longest first
    return next((aliases[prefix] for prefix in prefixes if prefix in aliases), prefixes[-1])


def parse_languages(names: Iterable[str]) -> list[str]:
    """Return the distinct codes of `names` in order, without `auto` and empty strings."""
    codes = dict.fromkeys(map(normalize_language, names))
    return [code for code in codes if code not in ("", UNDETERMINED)]


def require_language(name: str, supported: Sequence[str]) -> str:
    """Return the code of `name`, or raise `InputError` if it is not in `supported`."""
    code = normalize_language(name)
    if code not in supported:
        raise InputError(
            f"this model lacks the language {name!r}; it has {', '.join(sorted(supported))}"
        )
    return code


def resolve_candidates(request: LanguageRequest, supported: Sequence[str]) -> list[str]:
    """Return the distinct codes in `request`. An empty list means that any language is allowed."""
    if request is None:
        return []
    is_collection = isinstance(request, Iterable) and not isinstance(request, str | bytes)
    names = list(request) if is_collection else [request]
    if not all(isinstance(name, str) for name in names):
        raise InputError(f"language must be a string or a list of strings, got {request!r}")
    explicit_names = (name for name in map(str, names) if parse_languages([name]))
    return list(dict.fromkeys(require_language(name, supported) for name in explicit_names))


def is_whisper_language(code: str) -> bool:
    """Return whether `code` is one of the codes that Whisper's tokenizers have."""
    return code != UNDETERMINED and _load_aliases().get(code) == code


@cache
def _load_aliases() -> dict[str, str]:
    """Return the code for each alias. A line of the table is a code followed by its aliases."""
    aliases = {}
    for line in _ALIAS_TABLE_PATH.read_text("utf-8").splitlines():
        if not line.startswith("#"):
            names = line.split(",")
            aliases.update(dict.fromkeys(names, names[0]))
    return aliases | {"auto": UNDETERMINED}
