"""What an artifact's manifest records."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import dacite

from phoneprune_edge.results.pruning import PruningReport
from phoneprune_edge.results.record import Record
from phoneprune_edge.results.validation import StoredValidation
from phoneprune_runtime.artifact.directories import get_directory_size
from phoneprune_runtime.artifact.manifest import ARTIFACT_FORMAT, read_manifest, serialize_manifest
from phoneprune_runtime.errors import get_first_line


@dataclass(frozen=True)
class ArtifactReport(Record):
    """An artifact's contents, pruning and validation."""

    source: str
    target: str
    languages: list[str]
    size_bytes: int  # of the whole directory
    sizes: dict[str, int]  # stored bytes, by block or table
    merged: float  # the fraction of adjacent encoder frame pairs that token merging averages
    pruning: PruningReport | None
    check: StoredValidation | None  # None unless a build wrote the artifact
    manifest: dict[str, Any]  # every stored field

    def to_dict(self) -> dict[str, Any]:
        """Return `size_bytes` and every field of the manifest."""
        return {"size_bytes": self.size_bytes, **super().to_dict()["manifest"]}

    @classmethod
    def from_dict(cls, values: dict[str, Any]) -> Self:
        manifest = {key: value for key, value in values.items() if key != "size_bytes"}
        return super().from_dict({**values, "manifest": manifest})


def read_artifact_report(directory: Path) -> ArtifactReport:
    """Verify the checksums of the artifact in `directory`, and parse its manifest."""
    manifest = serialize_manifest(read_manifest(directory))
    try:
        return ArtifactReport.from_dict({"size_bytes": get_directory_size(directory), **manifest})
    except dacite.DaciteError as error:
        raise ARTIFACT_FORMAT.make_damage_error(directory, get_first_line(error)) from error
