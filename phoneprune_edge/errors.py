"""The exceptions of the build API. Each is an `InputError`, whose message names the cause."""

from __future__ import annotations

from typing import TYPE_CHECKING

from phoneprune_runtime.errors import InputError

if TYPE_CHECKING:  # every command imports this module, and `transcribe` must start quickly
    from phoneprune_edge.results.build import BuildReport
    from phoneprune_edge.results.evaluation import VerificationReport


class OptionError(InputError):
    """An argument has the wrong type, is out of range, or conflicts with another."""


class ParityError(InputError):
    """Exported graphs do not reproduce the checkpoint's predictions."""


class InfeasiblePlanError(InputError):
    """No compression plan satisfies the constraints of a build."""


class BuildError(InputError):
    """A model was built and validated, but the build failed. `report` describes that model."""

    def __init__(self, message: str, report: BuildReport) -> None:
        super().__init__(message)
        self.report = report

    def __reduce__(self) -> tuple[type, tuple[str, BuildReport]]:  # for process pools
        return type(self), (str(self), self.report)


class VerificationError(InputError):
    """A host's hypotheses disagree with the source model's. `report` has the measurements."""

    def __init__(self, report: VerificationReport) -> None:
        super().__init__(
            "; ".join(
                f"in {result.language} the host's text disagrees with {report.source}'s: "
                f"{result.failure}"
                for result in report.languages
                if result.failure
            )
        )
        self.report = report

    def __reduce__(self) -> tuple[type, tuple[VerificationReport]]:  # for process pools
        return type(self), (self.report,)
