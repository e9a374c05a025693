"""The device, precision and memory allocation of calibration."""

import ctypes
import platform
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from typing import Any

import torch

from phoneprune_edge.model.whisper import Whisper
from phoneprune_export.checkpoint import Checkpoint
from phoneprune_runtime.inference.hardware import detect_processor
from phoneprune_runtime.process import trim_heap

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # `mallopt` parameters, from glibc's malloc.h
_MMAP_THRESHOLD_BYTES = 128 << 20


@cache
def get_device() -> str:
    """Return the torch device for calibration: CUDA or MPS if available, else the CPU."""
    if torch.cuda.is_available():
        return "cuda"
    return "mps" if torch.backends.mps.is_available() else "cpu"


@cache
def get_matmul_dtype() -> torch.dtype:
    """Return bfloat16 if the device supports it natively (about 4 times faster), else float32."""
    if get_device() == "cuda":
        has_bfloat16 = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        has_bfloat16 = get_device() == "cpu" and "avx512bf16" in detect_processor().features
    return torch.bfloat16 if has_bfloat16 else torch.float32


def autocast_matmuls() -> AbstractContextManager[Any]:
    """Return a context in which matrix products run in `get_matmul_dtype()`."""
    if get_matmul_dtype() == torch.float32:
        return nullcontext()
    return torch.autocast(get_device(), get_matmul_dtype())


def create_calibration_model(checkpoint: Checkpoint) -> Whisper:
    """Return a model on the calibration device, to be run under `autocast_matmuls`."""
    _tune_allocator()
    return Whisper(checkpoint, get_device(), get_matmul_dtype())


def _tune_allocator() -> None:
    """Make glibc reuse memory for large tensors.

    By default it calls mmap for each, and the page faults double the time of attention.
    """
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_THRESHOLD, _MMAP_THRESHOLD_BYTES)
        libc.mallopt(_M_TRIM_THRESHOLD, -1)  # trim only in `trim_heap`
    trim_heap()
