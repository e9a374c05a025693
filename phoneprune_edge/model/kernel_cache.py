"""The capacity of the oneDNN kernel caches that torch uses on the CPU."""

import os

_CAPACITY_VARIABLES = ("LRU_CACHE_CAPACITY", "ONEDNN_PRIMITIVE_CACHE_CAPACITY")
_CAPACITY = 192


def limit_kernel_caches() -> None:
    """Set the capacities in the environment, unless the user has. torch has no API for them.

    torch caches a compiled kernel for each shape, and every batch has new shapes, so the default
    capacity takes gigabytes. oneDNN reads its variable only once, at its first operation, which
    a float32 model also triggers. Call this before any model runs, not just before calibration.
    """
    for variable in _CAPACITY_VARIABLES:
        os.environ.setdefault(variable, str(_CAPACITY))
