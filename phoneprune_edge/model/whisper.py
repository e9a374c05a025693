"""Whisper in torch, with per-block widths, padding compression and token merging.

It is the reference for the ONNX graphs and the model that calibration differentiates. It has no
KV cache. A batch is the concatenation of its sequences along the first axis.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional

from phoneprune_edge.model.blocks import BatchContext, Block, create_block, create_layer_norm
from phoneprune_edge.model.kernel_cache import limit_kernel_caches
from phoneprune_export.checkpoint import Checkpoint
from phoneprune_export.dimensions import ENCODER_POSITION_COUNT
from phoneprune_export.transforms.padding_compression import (
    BUCKET_SAMPLES,
    NO_PADDING_COMPRESSION,
    PaddingCompression,
)
from phoneprune_export.transforms.token_merging import LOUDNESS_WEIGHT
from phoneprune_export.weight_names import (
    DECODER_POSITIONS,
    EMBEDDING,
    ENCODER_POSITIONS,
    MEL_FILTERS,
    PROJECTION,
    is_in_encoder,
    is_linear_parameter,
)
from phoneprune_runtime.audio.constants import WINDOW_SAMPLES, Samples

_FFT_SAMPLES = 400
_HOP_SAMPLES = 160


@dataclass(frozen=True)
class ModelInput:
    """One clip, and the decoder's input tokens for it."""

    samples: Samples
    tokens: list[int]
    padding_compression: PaddingCompression | None  # None: the full window


@dataclass(frozen=True)
class _AudioEmbedding:
    frames: Tensor  # [frames, width]
    key_bias: Tensor  # as in `BatchContext`
    pair_loudness: Tensor


class Whisper:
    """In float32 on the CPU, weights share the checkpoint's memory: never modify one in place."""

    def __init__(
        self, checkpoint: Checkpoint, device: str = "cpu", matmul_dtype: torch.dtype = torch.float32
    ) -> None:
        limit_kernel_caches()
        dimensions = checkpoint.dimensions
        self.device = device
        self.mel_filters = torch.from_numpy(checkpoint.weights[MEL_FILTERS])
        self.weights: dict[str, Tensor] = {}
        for name, array in checkpoint.weights.items():
            dtype = matmul_dtype if is_linear_parameter(name) else None
            self.weights[name] = torch.from_numpy(array).to(device, dtype)
        self.encoder: dict[str, Block] = {}
        self.decoder: dict[str, Block] = {}
        for name in dimensions.blocks:
            blocks = self.encoder if is_in_encoder(name) else self.decoder
            blocks[name] = create_block(self.weights, name, dimensions)
        self.encoder_norm = create_layer_norm(self.weights, "encoder.norm")
        self.decoder_norm = create_layer_norm(self.weights, "decoder.norm")
        projection_name = EMBEDDING if dimensions.has_tied_embedding else PROJECTION
        self.projection = self.weights[projection_name].to(matmul_dtype)
        self.token_merging_fraction = checkpoint.token_merging_fraction
        self._token_merging_block = f"{dimensions.token_merging_layer}.feed"

    def embed(self, batch: Sequence[ModelInput]) -> tuple[Tensor, Tensor, BatchContext]:
        """Return the encoder's input, the decoder's input and the context of `batch`."""
        audio = [self._embed_audio(item.samples, item.padding_compression) for item in batch]
        token_table, position_table = self.weights[EMBEDDING], self.weights[DECODER_POSITIONS]
        text = [token_table[item.tokens] + position_table[: len(item.tokens)] for item in batch]
        context = BatchContext(
            key_biases=[embedding.key_bias for embedding in audio],
            token_counts=[len(item.tokens) for item in batch],
            pair_loudness=[embedding.pair_loudness for embedding in audio],
        )
        return torch.cat([embedding.frames for embedding in audio]), torch.cat(text), context

    def encode(self, hidden: Tensor, context: BatchContext) -> BatchContext:
        """Run the encoder on `hidden`, and return the context for `decode`."""
        for name, block in self.encoder.items():
            hidden = block(hidden, context)
            if self.token_merging_fraction and name == self._token_merging_block:
                hidden, context = _apply_token_merging(hidden, context, self.token_merging_fraction)
        return replace(context, encoder_output=self.encoder_norm(hidden))

    def decode(self, hidden: Tensor, context: BatchContext) -> Tensor:
        """Run the decoder on `hidden`, and return the next-token logits at each position."""
        for block in self.decoder.values():
            hidden = block(hidden, context)
        return functional.linear(self.decoder_norm(hidden), self.projection).float()

    def compute_logits(
        self,
        samples: Samples,
        tokens: list[int],
        padding_compression: PaddingCompression | None = None,
    ) -> Tensor:
        """Return the teacher-forced logits for one clip, [tokens, vocabulary]."""
        audio, text, context = self.embed([ModelInput(samples, tokens, padding_compression)])
        return self.decode(text, self.encode(audio, context))

    def get_linear_layers(self) -> dict[str, nn.Linear]:
        """Return the prunable matrices, those of the attention and feed-forward blocks, by name."""
        return {
            f"{block_name}.{name}": module
            for block_name, block in (self.encoder | self.decoder).items()
            for name, module in block.named_children()
            if isinstance(module, nn.Linear)
        }

    def _embed_audio(
        self, samples: Samples, compression: PaddingCompression | None
    ) -> _AudioEmbedding:
        compression = compression or NO_PADDING_COMPRESSION
        hidden = mel = self._compute_log_mel(samples)
        for name, stride in (("encoder.conv1", 1), ("encoder.conv2", 2)):
            weight, bias = self.weights[f"{name}.weight"], self.weights[f"{name}.bias"]
            hidden = functional.gelu(functional.conv1d(hidden, weight, bias, stride, padding=1))
        positions, frame_multiplicity = (
            torch.tensor(array, device=self.device)
            for array in compression.select_frames(len(samples))
        )
        # Every padding frame equals the second-to-last convolved frame, except the last of the
        # window, which equals the last.
        is_last = positions == ENCODER_POSITION_COUNT - 1
        indices = positions.clamp(max=hidden.shape[1] - 2) + is_last
        frames = hidden.T[indices] + self.weights[ENCODER_POSITIONS][positions]
        config = compression.config
        mergeable_count = len(frames) - config.representative_count if config else 0
        frame_loudness = mel.mean(0).view(-1, 2).mean(1)[indices[:mergeable_count]]
        return _AudioEmbedding(
            frames,
            key_bias=frame_multiplicity.float().log(),
            pair_loudness=frame_loudness.view(-1, 2).mean(1),
        )

    def _compute_log_mel(self, samples: Samples) -> Tensor:
        """Return [bins, mel frames] for `samples` and only the start of their padding."""
        padded_count = min((len(samples) // BUCKET_SAMPLES + 2) * BUCKET_SAMPLES, WINDOW_SAMPLES)
        padded = functional.pad(torch.tensor(samples), (0, padded_count - len(samples)))
        window = torch.hann_window(_FFT_SAMPLES)
        stft = torch.stft(padded, _FFT_SAMPLES, _HOP_SAMPLES, window=window, return_complex=True)
        log_mel = (self.mel_filters @ stft[:, :-1].abs() ** 2).clamp(min=1e-10).log10()
        return ((torch.maximum(log_mel, log_mel.max() - 8) + 4) / 4).to(self.device)


@contextmanager
def record_activations(
    linear_layers: dict[str, nn.Linear], callback: Callable[[str, Tensor, Tensor], None]
) -> Iterator[None]:
    """Call `callback(name, input, output)` after each forward pass of one of `linear_layers`."""

    def run_callback(name: str, _: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        callback(name, inputs[0], output)

    with ExitStack() as hooks:
        for name, layer in linear_layers.items():
            hooks.enter_context(layer.register_forward_hook(partial(run_callback, name)))
        yield


def _apply_token_merging(
    hidden: Tensor, context: BatchContext, fraction: float
) -> tuple[Tensor, BatchContext]:
    """Merge `fraction` of the pairs in each sequence. See `transforms.token_merging`."""
    merged_frames, merged_biases = [], []
    for frames, key_bias, pair_loudness in zip(
        hidden.split(context.frame_counts), context.key_biases, context.pair_loudness, strict=True
    ):
        pairs = frames[: 2 * len(pair_loudness)].unflatten(0, (-1, 2))
        costs = pairs.diff(dim=1).square().sum((1, 2)) * (LOUDNESS_WEIGHT * pair_loudness).exp()
        pair_count = len(costs) * round(100 * fraction) // 100  # in integers, as in the graph
        pair_starts = 2 * costs.argsort()[:pair_count]
        sizes = torch.ones_like(key_bias, dtype=torch.long)  # input frames in each output frame
        sizes[pair_starts], sizes[pair_starts + 1] = 2, 0
        first_indices = sizes.nonzero()[:, 0]
        last_indices = first_indices + sizes[first_indices] - 1
        merged_frames.append((frames[first_indices] + frames[last_indices]) / 2)
        merged_biases.append(key_bias[first_indices] + sizes[first_indices].log())
    return torch.cat(merged_frames), replace(context, key_biases=merged_biases)
