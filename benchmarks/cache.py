"""The directories that hold peers' environments, converted models and reference transcripts."""

from pathlib import Path

from phoneprune_runtime.process import get_cache_directory


def get_benchmark_cache() -> Path:
    return get_cache_directory() / "benchmarks"


def get_model_cache(model: str) -> Path:
    """Return the directory for the files derived from `model`, a hub name or a directory."""
    name = str(Path(model).resolve()) if Path(model).exists() else model
    return get_benchmark_cache() / "models" / name.strip("/").replace("/", "--")
