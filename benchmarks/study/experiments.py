"""The runs of the study, and the tables in which they appear."""

from dataclasses import dataclass
from typing import Any

from phoneprune_edge.compression.config import METHODS, PruningConfig

CALIBRATION_CORPORA = ("en", "en-aligned", "ko", "ja")
TEST_CORPORA = {"en": "en-clean", "ko": "ko", "ja": "ja"}


@dataclass(frozen=True)
class Run:
    model_size: str
    config: PruningConfig | None = None  # None for the dense artifact

    @property
    def name(self) -> str:
        """The stem of the run's results file. A change to it orphans stored results."""
        config = self.config
        if config is None:
            return f"{self.model_size}-dense"
        method = "control" if config.use_random_phones else config.method
        parts = [self.model_size, method, f"{config.sparsity:g}"]
        if config.uses_triplets:
            parts += [f"gamma{config.gamma:g}", str(config.triplet_count)]
        return "-".join([*parts, f"recovery{config.distillation_epochs:g}"])

    @property
    def dense_run(self) -> "Run":
        return Run(self.model_size)


def make_one_shot_run(model_size: str = "base", **config_fields: Any) -> Run:
    return Run(model_size, PruningConfig(**config_fields))


def make_distilled_run(**config_fields: Any) -> Run:
    return Run("base", PruningConfig(distillation_epochs=0.5, **config_fields))


# By parameter, then by its value.
SWEEPS: dict[str, dict[float, Run]] = {
    "sparsity": {value: make_one_shot_run(sparsity=value) for value in (0.3, 0.4, 0.5, 0.6, 0.7)},
    "gamma": {value: make_one_shot_run(gamma=value) for value in (0, 0.25, 0.5, 0.75, 1)},
    "triplets": {value: make_one_shot_run(triplet_count=value) for value in (16, 32, 64, 128)},
}
_ONE_SHOT = make_one_shot_run()
_CONTROL = make_one_shot_run(use_random_phones=True)
_DISTILLED = make_distilled_run()
_DISTILLED_OBS = make_distilled_run(method="obs")

# By title, then by row label. Each run is compared with its dense run.
TABLES = {
    "whisper-base at 50%": {
        **{method: make_one_shot_run(method=method) for method in METHODS},
        "phoneprune on random frames": _CONTROL,
        "phoneprune, distilled": _DISTILLED,
        "obs, distilled": _DISTILLED_OBS,
    },
    "whisper-small at 50%": {
        method: make_one_shot_run("small", method=method) for method in ("phoneprune", "obs")
    },
    **{
        f"whisper-base by {name}, one shot": {f"{value:g}": run for value, run in sweep.items()}
        for name, sweep in SWEEPS.items()
    },
}
# A run and its baseline, by row label.
PAIRED_RUNS = {
    "phoneprune ÷ obs, base, distilled": (_DISTILLED, _DISTILLED_OBS),
    "phoneprune ÷ obs, base, one shot": (_ONE_SHOT, make_one_shot_run(method="obs")),
    "phoneprune ÷ obs, small, one shot": (
        make_one_shot_run("small"),
        make_one_shot_run("small", method="obs"),
    ),
    "distilled ÷ one shot, base": (_DISTILLED, _ONE_SHOT),
    "triplets ÷ random frames, base, one shot": (_ONE_SHOT, _CONTROL),
    "γ 0.5 ÷ γ 0, base, one shot": (_ONE_SHOT, make_one_shot_run(gamma=0)),
}


def list_runs() -> list[Run]:
    """Return each distinct run of `TABLES`, and the dense runs."""
    runs = []
    for table in TABLES.values():
        for run in table.values():
            runs += [run.dense_run, run]
    return list(dict.fromkeys(runs))
