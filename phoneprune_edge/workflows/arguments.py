"""Validate and normalize the arguments of the public functions. Errors name the parameter."""

import os
from collections.abc import Collection, Iterable
from numbers import Integral, Real
from pathlib import Path

from phoneprune_edge.common.quantities import BYTES, FRACTION, MILLISECONDS, Quantity
from phoneprune_edge.compression.config import DEFAULT_TEACHER_EPOCHS, PruningConfig
from phoneprune_edge.errors import OptionError
from phoneprune_edge.planning.constraints import (
    BALANCED,
    FIXED_SPARSITY,
    PRESETS,
    BuildConstraints,
    make_budget,
)
from phoneprune_runtime.errors import InputError
from phoneprune_runtime.inference.hardware import resolve_thread_count
from phoneprune_runtime.languages import parse_languages

PathLike = str | os.PathLike[str]
OneOrMorePaths = PathLike | Iterable[PathLike]
OneOrMoreLanguages = str | Iterable[str]

DEFAULT_ALIGNMENT_MODEL = "openai/whisper-base"
_MIN_SIZE_BYTES = 10_000  # a smaller number was meant as megabytes


def parse_path(name: str, value: object) -> Path:
    if not isinstance(value, str | os.PathLike) or not os.fspath(value):
        raise OptionError(f"{name} must be a non-empty string or a path, got {value!r}")
    return Path(os.path.expanduser(value))  # noqa: PTH111 (Path.expanduser rejects "~name.wav")


def parse_paths(name: str, value: object, is_required: bool = False) -> list[Path]:
    paths = [parse_path(name, item) for item in _list_items(value)]
    if is_required and not paths:
        raise OptionError(f"{name} must name at least one file or directory")
    return paths


def parse_model(name: str, value: object) -> str:
    """Return a hub name or a directory. A path object is never looked up on the hub."""
    path = parse_path(name, value)
    if isinstance(value, str):
        return os.path.expanduser(value)  # noqa: PTH111 (a path would drop a leading "./")
    if not path.exists():
        raise InputError(f"{path} does not exist")
    return str(path)


def parse_models(name: str, value: object) -> list[str]:
    return list(dict.fromkeys(parse_model(name, item) for item in _list_items(value)))


def parse_language_codes(value: object) -> list[str]:
    """Return distinct Whisper codes for codes, locales or names. `auto` gives none."""
    names = _list_items(value)
    if not all(isinstance(name, str) for name in names):
        raise OptionError(f"languages must be a string or a list of strings, got {value!r}")
    return parse_languages(map(str, names))


def parse_choice(name: str, value: object, choices: Collection[str]) -> str:
    """Return the one of `choices` that `value` is, in any letter case."""
    if not isinstance(value, str) or value.lower() not in choices:
        raise OptionError(f"{name} must be one of {', '.join(choices)}, got {value!r}")
    return value.lower()


def parse_flag(name: str, value: object) -> bool:
    if not isinstance(value, bool):
        raise OptionError(f"{name} must be True or False, got {value!r}")
    return value


def parse_thread_count(value: object) -> int:
    try:
        return resolve_thread_count(None if value is None else _parse_integer("threads", value))
    except InputError as error:
        raise OptionError(str(error)) from None


def parse_pruning_config(
    *,
    sparsity: object,
    method: object,
    gamma: object,
    triplets: object,
    recovery: object,
    teacher: object,
    contrasts: object,
) -> PruningConfig:
    """Return the configuration of these options, where None selects the default."""
    defaults = PruningConfig()
    if recovery is None and teacher is not None:
        recovery = DEFAULT_TEACHER_EPOCHS
    return PruningConfig(
        sparsity=defaults.sparsity if sparsity is None else _parse_number("sparsity", sparsity),
        method=defaults.method if method is None else str(method).lower(),
        gamma=defaults.gamma if gamma is None else _parse_number("gamma", gamma),
        triplet_count=(
            defaults.triplet_count if triplets is None else _parse_integer("triplets", triplets)
        ),
        distillation_epochs=(
            defaults.distillation_epochs
            if recovery is None
            else _parse_number("recovery", recovery)
        ),
        teacher=None if teacher is None else parse_model("teacher", teacher),
        contrast_paths=tuple(parse_paths("contrasts", contrasts)),
    )


def parse_constraints(
    *,
    preset: object,
    max_size: object,
    max_latency: object,
    max_loss: object,
    sparsity: object,
    method: object,
    recovery: object,
    teacher: object,
) -> BuildConstraints:
    """Return a preset, a budget or a fixed sparsity, which exclude each other.

    `recovery` applies to any of them. Without a goal or a teacher, it selects a fixed sparsity.
    """
    budget_option = find_given_option(max_size=max_size, max_latency=max_latency, max_loss=max_loss)
    sparsity_option = find_given_option(sparsity=sparsity, method=method)
    given = [
        name for name in (find_given_option(preset=preset), budget_option, sparsity_option) if name
    ]
    if len(given) > 1:
        raise OptionError(f"{given[0]} and {given[1]} exclude each other")
    if sparsity_option or (recovery is not None and teacher is None and not given):
        return FIXED_SPARSITY
    if not budget_option:
        return BALANCED if preset is None else PRESETS[parse_choice("preset", preset, PRESETS)]
    if isinstance(max_size, int | float) and 0 < max_size < _MIN_SIZE_BYTES:
        raise OptionError(
            f"a numeric max_size is in bytes, got {max_size:g}: "
            f"for megabytes write '{max_size:g}MB'"
        )
    return make_budget(
        max_size=_parse_quantity("max_size", max_size, BYTES),
        max_latency=_parse_quantity("max_latency", max_latency, MILLISECONDS),
        max_loss=_parse_quantity("max_loss", max_loss, FRACTION),
    )


def find_given_option(**options: object) -> str | None:
    """Return the name of the first of `options` that is not None."""
    return next((name for name, value in options.items() if value is not None), None)


def _list_items(value: object) -> list[object]:
    """Return the items of a collection, none for None, and any other value alone."""
    if value is None:
        return []
    if isinstance(value, Iterable) and not isinstance(value, str | bytes | os.PathLike):
        return list(value)
    return [value]


def _parse_number(name: str, value: object) -> float:
    if not isinstance(value, Real) or isinstance(value, bool):
        raise OptionError(f"{name} must be a number, got {value!r}")
    return float(value)


def _parse_integer(name: str, value: object) -> int:
    if not isinstance(value, Integral) or isinstance(value, bool):
        raise OptionError(f"{name} must be an integer, got {value!r}")
    return int(value)


def _parse_quantity(name: str, value: object, quantity: Quantity) -> float | None:
    if value is None:
        return None
    if not isinstance(value, str):
        return _parse_number(name, value)
    try:
        return quantity.parse(value)
    except ValueError as error:
        raise OptionError(f"{name}: {error}") from None
