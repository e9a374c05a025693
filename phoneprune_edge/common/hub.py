"""Downloads from the Hugging Face hub, without telemetry and with actionable errors."""

import logging
import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from pathlib import Path

from huggingface_hub import constants, snapshot_download
from huggingface_hub.errors import (
    GatedRepoError,
    HfHubHTTPError,
    LocalEntryNotFoundError,
    OfflineModeIsEnabled,
    RepositoryNotFoundError,
)
from huggingface_hub.utils import _xet
from huggingface_hub.utils.tqdm import disable_progress_bars, progress_bar_states

from phoneprune_edge.common import progress
from phoneprune_runtime.errors import InputError, get_first_line
from phoneprune_runtime.process import override_environment_variable

_LOGIN_ADVICE = "run `hf auth login` or set HF_TOKEN"
_TELEMETRY_OPT_OUT = "HF_HUB_DISABLE_TELEMETRY"
_XET_SESSION_HOLDER = "_GLOBAL_XET_HOLDER"


def is_hub_name(model: str) -> bool:
    return re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", model) is not None


@cache
def download_snapshot(model: str, *patterns: str) -> Path:
    """Return the cache directory that holds the files of `model` that match `patterns`."""
    try:
        with configure_hub_client():
            return Path(snapshot_download(model, allow_patterns=list(patterns)))
    except Exception as error:  # the hub client propagates its HTTP library's exceptions
        raise InputError(_describe_failure(model, error)) from error


@contextmanager
def configure_hub_client() -> Iterator[None]:
    """Disable the hub client's telemetry, and its progress bars unless `track_progress` draws.

    Every hub access must run in this context. The client's settings are process-wide, so they
    are restored on exit, and concurrent threads must not enter it.
    """
    with _disable_telemetry(), preserve_progress_bar_settings():
        is_progress_enabled = logging.getLogger(progress.__name__).isEnabledFor(logging.INFO)
        # If HF_HUB_DISABLE_PROGRESS_BARS is set, it takes precedence and the call only warns.
        if not is_progress_enabled and constants.HF_HUB_DISABLE_PROGRESS_BARS is None:
            disable_progress_bars()
        yield


@contextmanager
def preserve_progress_bar_settings() -> Iterator[None]:
    """Restore the hub client's global and per-group progress bar settings on exit."""
    original_states = dict(progress_bar_states)
    try:
        yield
    finally:
        progress_bar_states.clear()
        progress_bar_states.update(original_states)


@contextmanager
def _disable_telemetry() -> Iterator[None]:
    with ExitStack() as stack:
        # The client reads the variable into this constant on import, and then consults only the
        # constant: for telemetry requests, and for torch's version and the agent in User-Agent.
        stack.enter_context(_override_attribute(constants, _TELEMETRY_OPT_OUT, True))
        # Its transfer backend, hf_xet, reads the variable itself.
        stack.enter_context(override_environment_variable(_TELEMETRY_OPT_OUT, "1"))
        # Recent clients share one Xet session, which keeps the setting that it was created with.
        if holder := getattr(_xet, _XET_SESSION_HOLDER, None):
            stack.enter_context(_override_attribute(_xet, _XET_SESSION_HOLDER, type(holder)()))
        yield


@contextmanager
def _override_attribute(owner: object, name: str, value: object) -> Iterator[None]:
    original = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, original)


def _describe_failure(model: str, error: BaseException) -> str:
    # The client reports most failures as a cache miss, with the actual error as its cause.
    is_cache_miss = isinstance(error, LocalEntryNotFoundError)
    cause = error.__cause__ or error if is_cache_miss else error
    status = cause.response.status_code if isinstance(cause, HfHubHTTPError) else None
    if isinstance(cause, GatedRepoError):
        return (
            f"{model} is a gated model: request access at https://huggingface.co/{model}, "
            f"then {_LOGIN_ADVICE}"
        )
    if isinstance(cause, RepositoryNotFoundError) or status == 404:
        reason = (
            "the model hub has no public model of that name: check the spelling, or for a "
            f"private model {_LOGIN_ADVICE}"
        )
    elif status in (401, 403):
        reason = f"the model hub rejected the access token: {_LOGIN_ADVICE} with a valid one"
    elif status is not None:
        reason = f"the model hub responded with HTTP status {status}: try again later"
    elif isinstance(cause, OfflineModeIsEnabled):
        reason = "it is not in the hub's cache, and HF_HUB_OFFLINE is set: unset it to download"
    elif is_cache_miss:
        reason = (
            f"the model hub cannot be reached ({get_first_line(cause)}): check the network "
            "connection and any proxy"
        )
    else:
        reason = f"its download from the model hub failed: {get_first_line(cause)}"
    if (parent := Path(model).parent).is_dir():  # probably a mistyped path
        return f"{model} does not exist in the directory {parent.resolve()} (and {reason})"
    return f"{model} does not exist as a directory, and {reason}"
