"""The processor's model and core count, and the peak memory of the process."""

import platform
import sys
from dataclasses import dataclass
from pathlib import Path

import psutil

from phoneprune_runtime.errors import InputError

MAX_THREADS = 256
_MAX_DEFAULT_THREADS = 4
# The instruction sets that decide which 8-bit and float kernels run.
_KERNEL_FEATURES = (
    "avx",
    "avx2",
    "avx512f",
    "avx512vnni",
    "avx512bf16",
    "avxvnni",
    "amxint8",
    "fma",
    "asimd",
    "asimddp",
    "i8mm",
    "sve",
)


@dataclass(frozen=True)
class Processor:
    name: str
    features: list[str]


def resolve_thread_count(requested: int | None) -> int:
    """Validate `requested`, or for None return the number of usable physical cores, up to 4."""
    if requested is not None:
        if not 1 <= requested <= MAX_THREADS:
            raise InputError(f"threads must be from 1 to {MAX_THREADS}, got {requested}")
        return requested
    core_count = min(psutil.cpu_count(logical=False) or 1, _MAX_DEFAULT_THREADS)
    if sys.platform == "darwin":  # macOS has no CPU affinity
        return core_count
    # A container or `taskset` may allow fewer cores than the machine has.
    return min(core_count, len(psutil.Process().cpu_affinity()))


def detect_processor() -> Processor:
    """Return the processor's name, and its instruction sets that affect kernel selection."""
    import cpuinfo  # slow, and transcription does not need it

    info = cpuinfo.get_cpu_info()
    flags = {flag.replace("_", "") for flag in info.get("flags", [])}
    name = info.get("brand_raw", platform.machine())
    return Processor(name, [feature for feature in _KERNEL_FEATURES if feature in flags])


def get_peak_memory_bytes() -> int:
    """Return the peak resident set size of this process."""
    if sys.platform == "win32":
        return psutil.Process().memory_info().peak_wset
    if sys.platform == "linux":  # getrusage would count the parent's memory from before exec
        status = Path("/proc/self/status").read_text()
        return int(status.split("VmHWM:")[1].split()[0]) * 1024
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
