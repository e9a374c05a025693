"""The unit of decoding: a window with its language."""

from dataclasses import dataclass, replace

from phoneprune_runtime.audio.segmentation import Window


@dataclass(frozen=True)
class Utterance:
    """A window of speech in one language."""

    window: Window
    language: str
    language_probability: float = 1
    suspected_language: str | None = None  # an unsupported language that it may be in instead

    def select(self, frames: slice) -> "Utterance":
        """Return the part of the utterance in these VAD frames."""
        return replace(self, window=self.window.select(frames))
