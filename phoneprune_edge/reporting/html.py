"""A build's report as one HTML file. It quotes users' speech, so it stays out of the artifact."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from difflib import SequenceMatcher
from pathlib import Path

import jinja2

from phoneprune_edge.reporting.sections import build_artifact_sections, format_summary
from phoneprune_edge.results.artifact import read_artifact_report
from phoneprune_edge.results.validation import ChangedClip
from phoneprune_runtime.artifact.directories import write_text_atomically
from phoneprune_runtime.errors import InputError
from phoneprune_runtime.languages import UNSPACED_LANGUAGES

_TEMPLATE_PATH = Path(__file__).parent / "data" / "report.html"
_GENERATOR_TAG = b'<meta name="generator" content="phoneprune-edge">'


@dataclass(frozen=True)
class _DiffSegment:
    dense: str
    built: str
    differs: bool


def resolve_report_path(artifact_directory: Path) -> Path:
    """Return the report's path, and raise `InputError` if another file is there."""
    directory = artifact_directory.resolve()
    path = directory.with_name(f"{directory.name}-report.html")
    if os.path.lexists(path) and not (path.is_file() and _GENERATOR_TAG in path.read_bytes()):
        raise InputError(
            f"{path} is not a phoneprune-edge report: move it, or choose another output directory"
        )
    return path


def write_html_report(artifact_directory: Path, changed_clips: Sequence[ChangedClip]) -> Path:
    """Write the report beside `artifact_directory`, and return its path."""
    artifact = read_artifact_report(artifact_directory)
    path = resolve_report_path(artifact_directory)
    template = jinja2.Template(_TEMPLATE_PATH.read_text("utf-8"), autoescape=True, trim_blocks=True)
    html = template.render(
        artifact=artifact,
        summary=format_summary(artifact),
        sections=build_artifact_sections(artifact),
        changed_clips=[(clip, _diff_hypotheses(clip)) for clip in changed_clips],
    )
    write_text_atomically(path, html)
    return path


def _diff_hypotheses(clip: ChangedClip) -> list[_DiffSegment]:
    dense, built = (
        list(text) if clip.language in UNSPACED_LANGUAGES else [f"{word} " for word in text.split()]
        for text in (clip.dense, clip.built)
    )
    opcodes = SequenceMatcher(None, dense, built).get_opcodes()
    return [
        _DiffSegment(
            dense="".join(dense[dense_start:dense_end]),
            built="".join(built[built_start:built_end]),
            differs=tag != "equal",
        )
        for tag, dense_start, dense_end, built_start, built_end in opcodes
    ]
