"""Transcripts stored by the content of the model and of the audio, so any machine can reuse them.

The layout is MODEL_KEY/SET.json, in which each clip's key maps to its text.
"""

import hashlib
import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from phoneprune_edge.speech.clips import Clip
from phoneprune_runtime.artifact.directories import write_text_atomically

_DIGEST_LENGTH = 16


@dataclass(frozen=True)
class TranscriptStore:
    """One model's transcripts."""

    directory: Path

    def list_missing_clips(self, set_name: str, clips: Sequence[Clip]) -> list[Clip]:
        texts = self._read_file(set_name)
        return [clip for clip in clips if _compute_clip_key(clip) not in texts]

    def read_texts(self, set_name: str, clips: Sequence[Clip]) -> list[str]:
        texts = self._read_file(set_name)
        return [texts[_compute_clip_key(clip)] for clip in clips]

    def add_texts(self, set_name: str, clips: Sequence[Clip], texts: Sequence[str]) -> None:
        stored_texts = self._read_file(set_name)
        stored_texts.update(zip(map(_compute_clip_key, clips), texts, strict=True))
        self.directory.mkdir(parents=True, exist_ok=True)
        content = json.dumps(stored_texts, indent=0, sort_keys=True)
        write_text_atomically(self.directory / f"{set_name}.json", content)

    def _read_file(self, set_name: str) -> dict[str, str]:
        path = self.directory / f"{set_name}.json"
        return json.loads(path.read_bytes()) if path.exists() else {}


def compute_digest(paths: Iterable[Path], *settings: object) -> str:
    """Return a digest of `settings` and the files' content, which ignores their names and order."""
    file_digests = []
    for path in paths:
        with path.open("rb") as file:
            file_digests.append(hashlib.file_digest(file, "sha256").hexdigest())
    content = json.dumps([sorted(file_digests), settings], sort_keys=True)
    return hashlib.sha256(content.encode()).hexdigest()[:_DIGEST_LENGTH]


@cache
def _compute_clip_key(clip: Clip) -> str:
    return compute_digest([clip.audio], clip.span_label, clip.language)
