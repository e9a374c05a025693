"""Autoregressive decoding with a KV cache that ONNX Runtime updates in place."""

import math
import mmap
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from phoneprune_runtime.artifact.manifest import TOKEN_CODES_INPUT
from phoneprune_runtime.inference.engine import (
    CrossAttentionCache,
    Engine,
    Floats,
    compute_frame_multiplicity,
)
from phoneprune_runtime.inference.sessions import convert_memory_errors, onnxruntime


class DecoderOutput(NamedTuple):
    logprobs: Floats  # of the next token, as [sequences, tokens, vocabulary]
    attention: Floats  # the alignment heads' sum, as [sequences, tokens, encoder outputs]


class DecoderState:
    """The KV cache and I/O binding of a batch of token sequences of equal length.

    There is one sequence for each window, or up to `beam_size` sequences for a single window. Each
    state owns its KV cache, so several can run concurrently on one engine.
    """

    def __init__(
        self, engine: Engine, cross_cache: CrossAttentionCache, beam_size: int = 1
    ) -> None:
        self.frame_multiplicity = compute_frame_multiplicity(cross_cache)
        self._engine = engine
        self._cross_cache = cross_cache
        self._binding = engine.decoder.io_binding()
        self._cache_length = np.zeros((), np.int64)  # in tokens
        self._skip = np.zeros(1, np.int64)
        self._tokens = np.zeros((0, 0), np.int64)
        max_sequences = len(cross_cache["key_bias"]) * beam_size
        self._kv_cache = {
            name: _allocate_lazily([max_sequences, *shape])
            for name, shape in engine.kv_cache_shapes.items()
        }

    def run_step(self, tokens: Sequence[Sequence[int]], skip: int = 0) -> DecoderOutput:
        """Append `tokens[i]` to sequence `i`: the prefill, and then one token at a time.

        A batch of one sequence may also take several tokens after the prefill.
        The output omits the first `skip` tokens. The next call may overwrite its arrays.
        """
        sequence_count, token_count = len(tokens), len(tokens[0])
        if sequence_count != len(self._tokens):
            self._bind_caches(sequence_count)
        if (sequence_count, token_count) != self._tokens.shape or skip != self._skip[0]:
            self._bind_step_buffers(sequence_count, token_count, skip)
        self._tokens[:] = tokens
        if self._engine.embedding:
            self._engine.embedding.read_rows(self._tokens.ravel().tolist(), self._embedding_rows)
        self._engine.decoder.run_with_iobinding(self._binding)
        self._cache_length += token_count
        return DecoderOutput(self._logprobs, self._attention[:, skip:])

    def discard_tokens(self, token_count: int) -> None:
        """Remove the last `token_count` tokens of every sequence from the KV cache."""
        self._cache_length -= token_count

    def reorder_cache(self, sources: list[int]) -> None:
        """Reorder the KV cache so that index `i` holds sequence `sources[i]`.

        With several windows this also reorders the caller's cross-attention cache in place, which
        makes it unusable for another pass.
        """
        targets = [index for index, source in enumerate(sources) if index != source]
        moved_sources = [sources[index] for index in targets]
        for cache in self._kv_cache.values():
            cache[targets, :, : self._cache_length] = cache[moved_sources, :, : self._cache_length]
        for batch in self._cross_cache.values():
            if len(batch) > 1:  # a single window is broadcast over the sequences
                for target, source in zip(targets, moved_sources, strict=True):
                    batch[target] = batch[source]

    def _bind_caches(self, sequence_count: int) -> None:
        for name, batch in self._cross_cache.items():
            self._binding.bind_ortvalue_input(name, _wrap_array(batch[:sequence_count]))
        for name, cache in self._kv_cache.items():
            # Past and present are one buffer, so a step writes its own entries and copies nothing.
            value = _wrap_array(cache[:sequence_count])
            self._binding.bind_ortvalue_input(f"past_{name}", value)
            self._binding.bind_ortvalue_output(f"present_{name}", value)

    def _bind_step_buffers(self, sequence_count: int, token_count: int, skip: int) -> None:
        engine = self._engine
        window_count, _, _, frame_count = self._cross_cache["key_bias"][:sequence_count].shape
        self._skip[0] = skip
        self._tokens = np.empty((sequence_count, token_count), np.int64)
        logprobs_shape = (sequence_count, token_count - skip, engine.vocabulary_size)
        self._logprobs = np.empty(logprobs_shape, np.float32)
        self._attention = np.empty((sequence_count, token_count, frame_count), np.float32)
        inputs: dict[str, np.ndarray] = {
            "tokens": self._tokens,
            "offset": self._cache_length,
            "skip": self._skip,
        }
        outputs = {
            "logits": self._logprobs,
            "attention": self._attention.reshape(window_count, -1, frame_count),
        }
        if engine.embedding:
            codes = np.empty((sequence_count, token_count, *engine.embedding.row_shape), np.uint8)
            inputs[TOKEN_CODES_INPUT] = codes
            self._embedding_rows = codes.reshape(sequence_count * token_count, -1)
        for name, array in inputs.items():
            self._binding.bind_ortvalue_input(name, _wrap_array(array))
        for name, array in outputs.items():
            self._binding.bind_ortvalue_output(name, _wrap_array(array))


def _allocate_lazily(shape: list[int]) -> Floats:
    """Return zeros whose pages become resident when written. `np.zeros` commits all at once."""
    size_bytes = math.prod(shape) * np.dtype(np.float32).itemsize
    with convert_memory_errors():
        return np.frombuffer(mmap.mmap(-1, size_bytes), np.float32).reshape(shape)


def _wrap_array(array: np.ndarray) -> onnxruntime.OrtValue:
    """Return an `OrtValue` that reads and writes the array's own memory, without a copy."""
    return onnxruntime.OrtValue.ortvalue_from_numpy(array)
