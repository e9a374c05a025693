"""The decoding options, their defaults and their validation."""

import reprlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, fields
from functools import partial
from numbers import Integral, Real
from typing import Any, cast

import numpy as np

from phoneprune_runtime.artifact.manifest import Manifest
from phoneprune_runtime.errors import InputError

MAX_BEAM_SIZE = 16
MAX_BATCH_SIZE = 16
_MAX_TEMPERATURE_COUNT = 11
# The keywords for Whisper's published decoding: greedy search on all of the audio.
GREEDY_WITHOUT_VAD: dict[str, Any] = {"vad": False, "temperature": 0}


@dataclass(frozen=True)
class DecodingOptions:
    """The validated keywords of `Transcriber.transcribe`, which documents them."""

    prompt: str = ""
    hotwords: str | Sequence[str] = ()
    translate: bool = False
    beam_size: int = 1
    temperature: float | Sequence[float] = (0, 0.4, 0.8)
    vad: bool = True
    batch_size: int = 4
    full_window: bool = False

    def __post_init__(self) -> None:
        """Validate each value and store it as a built-in type. None selects the default."""
        for field in fields(self):
            value = getattr(self, field.name)
            normalize = _NORMALIZERS.get(field.name, _normalize_flag)
            normalized = normalize(field.name, field.default if value is None else value)
            object.__setattr__(self, field.name, normalized)

    @property
    def temperatures(self) -> Sequence[float]:
        """The first pass's temperature, followed by those of the temperature fallback."""
        return cast(tuple[float, ...], self.temperature)


def _make_value_error(name: str, expected: str, value: object) -> InputError:
    return InputError(f"{name} must be {expected}, got {reprlib.repr(value)}")


def _unwrap_numpy(value: Any) -> Any:
    """Convert a NumPy scalar or array to built-in types."""
    return value.tolist() if isinstance(value, np.generic | np.ndarray) else value


def _list_items(value: Any) -> list[Any]:
    """Return the items of a collection, or a single value as the only item."""
    value = _unwrap_numpy(value)
    if isinstance(value, str | bytes | bytearray | Mapping) or not isinstance(value, Iterable):
        return [value]
    items = [_unwrap_numpy(item) for item in value]
    # The iteration order of a set changes between processes, and the transcript would with it.
    return sorted(items, key=str) if isinstance(value, set | frozenset) else items


def _normalize_flag(name: str, value: Any) -> bool:
    flag = _unwrap_numpy(value)
    if not (isinstance(flag, int) and flag in (0, 1)):
        raise _make_value_error(name, "True or False", value)
    return bool(flag)


def _normalize_count(name: str, value: Any, maximum: int) -> int:
    count = _unwrap_numpy(value)
    if isinstance(count, bool) or not (isinstance(count, Integral) and 1 <= int(count) <= maximum):
        raise _make_value_error(name, f"an integer from 1 to {maximum}", value)
    return int(count)


def _normalize_prompt(name: str, value: Any) -> str:
    if not isinstance(value, str):
        raise _make_value_error(name, "a string", value)
    return str(value)


def _normalize_hotwords(name: str, value: Any) -> tuple[str, ...]:
    hotwords = _list_items(value)
    if not all(isinstance(hotword, str) for hotword in hotwords):
        raise _make_value_error(name, "a string or a collection of strings", value)
    return tuple(hotwords)


def _normalize_temperature(name: str, value: Any) -> tuple[float, ...]:
    items = _list_items(value)
    is_valid = all(isinstance(item, Real) and 0 <= cast(float, item) <= 1 for item in items)
    if not (is_valid and 1 <= len(items) <= _MAX_TEMPERATURE_COUNT):
        raise _make_value_error(name, f"1 to {_MAX_TEMPERATURE_COUNT} numbers from 0 to 1", value)
    return tuple(map(float, items))


_NORMALIZERS: dict[str, Callable[[str, Any], object]] = {
    "prompt": _normalize_prompt,
    "hotwords": _normalize_hotwords,
    "beam_size": partial(_normalize_count, maximum=MAX_BEAM_SIZE),
    "temperature": _normalize_temperature,
    "batch_size": partial(_normalize_count, maximum=MAX_BATCH_SIZE),
}


def require_task(options: DecodingOptions, manifest: Manifest) -> None:
    """Raise `InputError` if `options` requests translation and the artifact cannot translate."""
    if options.translate and not manifest.can_translate:
        cause = (
            "it was pruned on transcripts only; build it with --preset dense"
            if manifest.pruning
            else "its source model was not trained for translation"
        )
        raise InputError(f"this artifact does not translate: {cause}")
