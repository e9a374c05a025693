"""Run phoneprune-edge artifacts, without torch."""

from phoneprune_runtime.decoding.segments import Segment, Word
from phoneprune_runtime.errors import InputError
from phoneprune_runtime.live import LiveStream, Update
from phoneprune_runtime.transcriber import Transcriber, Transcript, Transcription

__all__ = [
    "InputError",
    "LiveStream",
    "Segment",
    "Transcriber",
    "Transcript",
    "Transcription",
    "Update",
    "Word",
]
