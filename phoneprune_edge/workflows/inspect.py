"""`inspect`: read what an artifact's manifest records."""

from phoneprune_edge.results.artifact import ArtifactReport, read_artifact_report
from phoneprune_edge.workflows.arguments import PathLike, parse_path


def inspect_artifact(artifact: PathLike) -> ArtifactReport:
    """Verify an artifact's checksums, and return its sizes, pruning and validation.

    This needs only the runtime's dependencies.

    Args:
        artifact: A directory that `build_artifact` or `export_artifact` wrote, for any target.

    Returns:
        The manifest's contents. `to_dict()` is the output of `inspect --json`.

    Raises:
        InputError: `artifact` is not an artifact, is damaged, or has a newer format.
    """
    return read_artifact_report(parse_path("artifact", artifact))
