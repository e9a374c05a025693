"""The checkpoint that a command starts from, loaded at most once."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from phoneprune_edge.model.loading import load_model, read_default_languages, read_source_languages
from phoneprune_export.checkpoint import Checkpoint
from phoneprune_runtime.languages import resolve_candidates


@dataclass(frozen=True)
class SourceModel:
    """A hub name or directory. Its languages are known without reading its weights."""

    name: str

    @cached_property
    def supported_languages(self) -> list[str]:
        """The tokenizer's languages. Raises `InputError` for a pruned checkpoint."""
        return read_source_languages(self.name)

    @cached_property
    def default_languages(self) -> list[str]:
        """The languages that the generation configuration sets, if any."""
        return read_default_languages(self.name)

    def load_checkpoint(self, languages: Sequence[str] = ()) -> Checkpoint:
        """Return the checkpoint restricted to `languages`, or with all its own if none is given.

        The first call reads the weights, and later results share them.
        """
        codes = resolve_candidates(languages, self._checkpoint.languages)
        return replace(self._checkpoint, languages=codes or self._checkpoint.languages)

    @cached_property
    def _checkpoint(self) -> Checkpoint:
        return load_model(self.name)
