"""Prune Whisper with PhonePrune, export it to ONNX, and measure the result.

Each name is imported on first use, so importing this package does not import torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from phoneprune_edge.common.staging import DestinationError
    from phoneprune_edge.errors import (
        BuildError,
        InfeasiblePlanError,
        OptionError,
        ParityError,
        VerificationError,
    )
    from phoneprune_edge.results.alignment import AlignmentReport
    from phoneprune_edge.results.artifact import ArtifactReport
    from phoneprune_edge.results.build import BuildReport
    from phoneprune_edge.results.evaluation import EvaluationReport, VerificationReport
    from phoneprune_edge.results.export import ExportReport
    from phoneprune_edge.results.pruning import PruningReport
    from phoneprune_edge.workflows.align import align_speech
    from phoneprune_edge.workflows.build import build_artifact
    from phoneprune_edge.workflows.evaluate import evaluate_model
    from phoneprune_edge.workflows.export import export_artifact
    from phoneprune_edge.workflows.inspect import inspect_artifact
    from phoneprune_edge.workflows.prune import prune_checkpoint
    from phoneprune_edge.workflows.verify import verify_artifact
    from phoneprune_runtime.errors import InputError

__all__ = [
    "AlignmentReport",
    "ArtifactReport",
    "BuildError",
    "BuildReport",
    "DestinationError",
    "EvaluationReport",
    "ExportReport",
    "InfeasiblePlanError",
    "InputError",
    "OptionError",
    "ParityError",
    "PruningReport",
    "VerificationError",
    "VerificationReport",
    "align_speech",
    "build_artifact",
    "evaluate_model",
    "export_artifact",
    "inspect_artifact",
    "prune_checkpoint",
    "verify_artifact",
]

_MODULE_BY_NAME = {
    "align_speech": ".workflows.align",
    "build_artifact": ".workflows.build",
    "evaluate_model": ".workflows.evaluate",
    "export_artifact": ".workflows.export",
    "inspect_artifact": ".workflows.inspect",
    "prune_checkpoint": ".workflows.prune",
    "verify_artifact": ".workflows.verify",
    "AlignmentReport": ".results.alignment",
    "ArtifactReport": ".results.artifact",
    "BuildReport": ".results.build",
    "EvaluationReport": ".results.evaluation",
    "ExportReport": ".results.export",
    "PruningReport": ".results.pruning",
    "VerificationReport": ".results.evaluation",
    "BuildError": ".errors",
    "DestinationError": ".common.staging",
    "InfeasiblePlanError": ".errors",
    "InputError": "phoneprune_runtime.errors",
    "OptionError": ".errors",
    "ParityError": ".errors",
    "VerificationError": ".errors",
}

if not TYPE_CHECKING:  # a type checker would otherwise accept any misspelled name

    def __getattr__(name: str) -> object:
        if name not in _MODULE_BY_NAME:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        try:
            return getattr(import_module(_MODULE_BY_NAME[name], __name__), name)
        except ModuleNotFoundError as error:
            error.add_note(f"{name} needs the build extra: pip install '.[build]'")
            raise

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
