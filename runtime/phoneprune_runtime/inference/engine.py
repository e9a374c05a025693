"""The sessions of an artifact's three graphs, and the encoder's forward pass."""

from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from phoneprune_runtime.artifact.manifest import (
    DECODER_FILE,
    ENCODER_FILE,
    PACKED_WEIGHTS_FILE,
    TOKEN_CODES_INPUT,
    VAD_FILE,
    WEIGHTS_FILE,
    read_manifest,
)
from phoneprune_runtime.audio.constants import Samples
from phoneprune_runtime.errors import InputError
from phoneprune_runtime.inference.embedding import EmbeddingReader
from phoneprune_runtime.inference.expansion import expand_weights
from phoneprune_runtime.inference.expansion_cache import get_cached_weights
from phoneprune_runtime.inference.sessions import create_session, shrink_arena
from phoneprune_runtime.process import trim_heap

Floats = NDArray[np.float32]
# The encoder's outputs for a batch of windows, by the decoder's input names: each layer's
# cross-attention keys and values (float32, or int8 with further tensors for their scales), and
# `key_bias`, which is added to the attention logits.
CrossAttentionCache = dict[str, np.ndarray]


class Engine:
    """The ONNX Runtime sessions of one artifact. Threads may share it."""

    def __init__(
        self, directory: Path, thread_count: int, trace_directory: Path | None = None
    ) -> None:
        load_graphs = partial(self._load_graphs, directory, thread_count, trace_directory)
        packed_path, size_bytes = directory / PACKED_WEIGHTS_FILE, None
        if packed_path.exists():
            size_bytes = read_manifest(directory, verify_files=False).expanded_size_bytes
        if size_bytes is None:
            load_graphs(weights=None)
            return
        if cached_path := get_cached_weights(packed_path, size_bytes):
            # Another process may evict the entry before it is open. Any other error recurs below.
            with suppress(InputError, OSError):
                load_graphs(weights=cached_path)
                return
        load_graphs(weights=expand_weights(packed_path, size_bytes))

    def _load_graphs(
        self,
        directory: Path,
        thread_count: int,
        trace_directory: Path | None,
        weights: Path | bytes | None,
    ) -> None:
        # The decoder's large matrices are prepacked first, while little else is in memory.
        self.decoder, self.encoder, self.vad = (
            create_session(directory / name, thread_count, trace_directory, weights)
            for name in (DECODER_FILE, ENCODER_FILE, VAD_FILE)
        )
        input_shapes = {value.name: value.shape for value in self.decoder.get_inputs()}
        metadata = self.decoder.get_modelmeta().custom_metadata_map
        # [heads, max_tokens, head size] for one sequence, by a name such as "keys.0".
        self.kv_cache_shapes = {
            name.removeprefix("past_"): [shape[1], int(metadata["max_tokens"]), shape[3]]
            for name, shape in input_shapes.items()
            if name.startswith("past_")
        }
        self.embedding = None  # None if the embedding lookup is inside the decoder graph
        if TOKEN_CODES_INPUT in input_shapes:
            self.embedding = EmbeddingReader(
                directory / WEIGHTS_FILE if weights is None else weights,
                offset_bytes=int(metadata[TOKEN_CODES_INPUT]),
                row_shape=input_shapes[TOKEN_CODES_INPUT][2:],
            )
        logits_output = self.decoder.get_outputs()[-2]
        self.vocabulary_size = logits_output.shape[-1]
        self._encoder_output_names = [value.name for value in self.encoder.get_outputs()]
        # Shrinking needs a copy of the outputs, and that of a float32 cache would raise the peak.
        self._should_shrink_encoder_arena = any(
            value.type == "tensor(int8)" for value in self.encoder.get_outputs()
        )

    def encode(self, windows: Sequence[Samples], full_window: bool) -> CrossAttentionCache:
        """Encode each window, and stack the outputs. `full_window` disables padding compression.

        Shorter outputs are padded with encoder frames that `key_bias` masks.
        """
        cross_cache = self._encode_batch(windows, full_window)
        if self._should_shrink_encoder_arena:
            # A process that encodes once can then decode in the same memory. Later calls keep the
            # arena, because its page faults take 4% of the encoder's time.
            self._should_shrink_encoder_arena = False
            cross_cache = {name: array.copy() for name, array in cross_cache.items()}
            shrink_arena(self.encoder)
            trim_heap()
        return cross_cache

    def _encode_batch(self, windows: Sequence[Samples], full_window: bool) -> CrossAttentionCache:
        if len(windows) == 1:
            return self._encode_window(windows[0], full_window)
        batch: CrossAttentionCache = {}
        # The longest window goes first, since its outputs set the shapes of the batch.
        for index in np.argsort([-len(window) for window in windows]):
            for name, output in self._encode_window(windows[index], full_window).items():
                if name not in batch:
                    batch[name] = np.zeros((len(windows), *output.shape[1:]), output.dtype)
                    if name == "key_bias":
                        batch[name].fill(-np.inf)
                unpadded = tuple(slice(size) for size in output.shape[1:])
                batch[name][index][unpadded] = output[0]
        return batch

    def _encode_window(self, samples: Samples, full_window: bool) -> CrossAttentionCache:
        inputs = {"samples": np.ascontiguousarray(samples), "full_window": np.array(full_window)}
        outputs = self.encoder.run(self._encoder_output_names, inputs)
        return dict(zip(self._encoder_output_names, outputs, strict=True))

    def release_memory(self) -> None:
        """Return the unused regions of the sessions' arenas to the operating system.

        An arena otherwise keeps its peak size, so after one allocation failure it would hold the
        memory that smaller inputs need outside it.
        """
        for session in (self.encoder, self.decoder, self.vad):
            shrink_arena(session)
        trim_heap()


def select_window(cross_cache: CrossAttentionCache, index: int) -> CrossAttentionCache:
    """Return a view of one window of a batch."""
    return {name: array[index, None] for name, array in cross_cache.items()}


def compute_frame_multiplicity(cross_cache: CrossAttentionCache) -> NDArray[np.int16]:
    """Return the number of 20 ms frames that each encoder output represents, as [windows, outputs].

    It exceeds 1 after token merging or padding compression, and is 0 for a masked output.
    """
    return np.rint(np.exp(cross_cache["key_bias"][:, 0, 0])).astype(np.int16)


def expand_attention(attention: Floats, frame_multiplicity: NDArray[np.int16]) -> Floats:
    """Convert one window's attention from [tokens, encoder outputs] to [tokens, 20 ms frames]."""
    return (attention / frame_multiplicity.clip(min=1)).repeat(frame_multiplicity, axis=1)
