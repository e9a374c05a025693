"""The encoder's front end: log-mel spectrogram, convolutions and padding compression."""

from dataclasses import dataclass, replace

import numpy as np

from phoneprune_export.dimensions import ENCODER_POSITION_COUNT
from phoneprune_export.graphs.builder import GraphBuilder
from phoneprune_export.graphs.layers import LayerBuilder
from phoneprune_export.graphs.spectrogram import build_power_spectrogram
from phoneprune_export.quantization import quantize_per_channel
from phoneprune_export.transforms.padding_compression import BUCKET_SAMPLES, PaddingCompression
from phoneprune_export.weight_names import ENCODER_POSITIONS, MEL_FILTERS
from phoneprune_runtime.audio.constants import SAMPLES_PER_ENCODER_FRAME, WINDOW_SAMPLES

FFT_SAMPLES = 400
HOP_SAMPLES = 160
WINDOW_MEL_FRAMES = WINDOW_SAMPLES // HOP_SAMPLES
_DYNAMIC_RANGE_LOG10 = 8.0  # of power, below the maximum
_SILENCE_LOG_MEL = -1.5  # the normalized level of digital silence
# Encoder frames of padding that are convolved: enough that the receptive field of the
# second-to-last frame holds only padding.
_CONVOLVED_PADDING_FRAMES = 6


@dataclass(frozen=True)
class AudioEmbedding:
    """The input of the first encoder layer."""

    frames: str  # [clips, frames, width]
    key_bias: str  # [frames], the log of each frame's multiplicity
    # [pairs], the mean log-mel level of each pair of frames that token merging may merge.
    # These are the leading frames. None disables token merging.
    pair_loudness: str | None = None


@dataclass(frozen=True)
class _FrameSelection:
    uncompressed_count: str  # a scalar: the frames before the first representative position
    positions: str  # [frames]
    frame_multiplicity: str  # [frames]


def embed_samples(
    layers: LayerBuilder, compression: PaddingCompression, samples: str, full_window: str
) -> AudioEmbedding:
    """Embed one clip's PCM. The boolean `full_window` disables compression and token merging."""
    graph = layers.graph
    sample_count = graph.add_node("Shape", samples)
    padded_count = graph.add_node("Mul", _count_mel_frames(graph, sample_count), HOP_SAMPLES)
    pads = graph.add_node("Concat", [0], graph.add_node("Sub", padded_count, sample_count), axis=0)
    mel = _build_log_mel(layers, graph.add_node("Pad", samples, pads))
    selection = _select_frames(graph, compression, sample_count, full_window)
    embedding = _embed_frames(layers, mel, selection)
    if not (layers.checkpoint.token_merging_fraction and compression.config):
        return embedding
    pair_loudness = _build_pair_loudness(layers, mel, selection.uncompressed_count, full_window)
    return replace(embedding, pair_loudness=pair_loudness)


def embed_log_mel(
    layers: LayerBuilder, compression: PaddingCompression, mel: str, *, is_zero_padded: bool
) -> AudioEmbedding:
    """Embed a host's padded log-mel features, [clips, bins, mel frames].

    The padding is the trailing run of mel frames equal to the last, and the longest clip selects
    the bucket of `compression`. A log-mel level of zero is not silence, so if the host's features
    are zero-padded, the padding is replaced.
    """
    graph = layers.graph
    audio_length = _detect_audio_length(graph, mel)
    sample_count = graph.add_node("Mul", audio_length, HOP_SAMPLES)
    padded_length = _count_mel_frames(graph, sample_count)
    mel = graph.add_node("Slice", mel, [0], audio_length if is_zero_padded else padded_length, [2])
    if is_zero_padded:
        max_level = graph.add_node("ReduceMax", mel, keepdims=0)
        min_level = graph.add_node("Sub", max_level, _DYNAMIC_RANGE_LOG10 / 4)
        padding_length = graph.add_node("Sub", padded_length, audio_length)
        pads = graph.add_node("Concat", [0, 0, 0, 0, 0], padding_length, axis=0)
        mel = graph.add_node("Pad", mel, pads, graph.add_node("Max", min_level, _SILENCE_LOG_MEL))
    selection = _select_frames(graph, compression, sample_count, graph.add_constant(False))
    return _embed_frames(layers, graph.add_node("Transpose", mel, perm=[0, 2, 1]), selection)


def _detect_audio_length(graph: GraphBuilder, mel: str) -> str:
    """Return the number of mel frames before the padding: at least 1."""
    last_frame = graph.add_node("Slice", mel, [-1], [WINDOW_MEL_FRAMES], [2])
    differences = graph.add_node("Abs", graph.add_node("Sub", mel, last_frame))
    differences = graph.add_node("ReduceMax", differences, [0, 1], keepdims=0)
    limit = graph.add_node("Add", graph.add_node("Size", differences), 1)
    lengths = graph.add_node("Range", 1, limit, 1)
    is_audio = graph.add_node("Greater", differences, 0.0)
    return graph.add_node("ReduceMax", graph.add_node("Where", is_audio, lengths, 1))


def _count_mel_frames(graph: GraphBuilder, sample_count: str) -> str:
    """Return the number of mel frames to convolve: the audio and the start of its padding."""
    audio_frames = graph.add_node("Div", sample_count, SAMPLES_PER_ENCODER_FRAME)
    encoder_frames = graph.add_node("Add", audio_frames, _CONVOLVED_PADDING_FRAMES)
    return graph.add_node("Min", graph.add_node("Mul", encoder_frames, 2), WINDOW_MEL_FRAMES)


def _build_log_mel(layers: LayerBuilder, samples: str) -> str:
    """Return [1, mel frames, bins]."""
    graph = layers.graph
    pads = [FFT_SAMPLES // 2, FFT_SAMPLES // 2 - HOP_SAMPLES]
    centered = graph.add_node("Pad", samples, pads, mode="reflect")
    centered = graph.add_node("Reshape", centered, [1, -1])
    power = build_power_spectrogram(graph, centered, FFT_SAMPLES, HOP_SAMPLES)
    mel = graph.add_node("MatMul", power, layers.checkpoint.weights[MEL_FILTERS].T)
    log_mel = graph.add_node("Log", graph.add_node("Max", mel, 1e-10))
    log_mel = graph.add_node("Mul", log_mel, float(1 / np.log(10)))
    min_level = graph.add_node("Sub", graph.add_node("ReduceMax", log_mel), _DYNAMIC_RANGE_LOG10)
    log_mel = graph.add_node("Max", log_mel, min_level)
    return graph.add_node("Add", graph.add_node("Mul", log_mel, 0.25), 1.0)


def _select_frames(
    graph: GraphBuilder, compression: PaddingCompression, sample_count: str, full_window: str
) -> _FrameSelection:
    """Add the graph equivalent of `PaddingCompression.select_frames`."""
    last_bucket = len(compression.start_positions) - 1
    bucket = graph.add_node("Min", graph.add_node("Div", sample_count, BUCKET_SAMPLES), last_bucket)
    bucket = graph.add_node("Squeeze", graph.add_node("Where", full_window, last_bucket, bucket))
    uncompressed_count = graph.add_node("Gather", compression.start_positions, bucket)
    uncompressed = graph.add_node("Range", 0, uncompressed_count, 1)
    ones = graph.add_node("Expand", 1.0, graph.add_node("Shape", uncompressed))

    def gather_bucket(table: np.ndarray, dtype: type) -> str:
        # int16 would suffice, but the WebAssembly build of transformers.js has no Cast for it.
        return graph.add_node("Gather", graph.add_cast(table.astype(np.int32), dtype), bucket)

    representatives = gather_bucket(compression.representative_positions, np.int64)
    multiplicities = gather_bucket(compression.multiplicities, np.float32)
    return _FrameSelection(
        uncompressed_count,
        positions=graph.add_node("Concat", uncompressed, representatives, axis=0),
        frame_multiplicity=graph.add_node("Concat", ones, multiplicities, axis=0),
    )


def _embed_frames(layers: LayerBuilder, mel: str, selection: _FrameSelection) -> AudioEmbedding:
    graph, positions = layers.graph, selection.positions
    with graph.track_size("convolutions"):
        # The first convolution is a small fraction of the computation, so it runs in float.
        hidden = _build_convolution(layers, mel, "encoder.conv1", stride=1, quantize=False)
        hidden = _build_convolution(layers, hidden, "encoder.conv2", stride=2, quantize=True)
    # Every frame after the audio equals the second-to-last convolved frame, except the last of
    # the window. That one overlaps the convolution's zero padding, as the last convolved one does.
    padding_index = graph.add_node("Sub", graph.add_node("Shape", hidden, start=1, end=2), 2)
    is_last = graph.add_node("Equal", positions, ENCODER_POSITION_COUNT - 1)
    indices = graph.add_node("Where", is_last, -1, graph.add_node("Min", positions, padding_index))
    hidden = graph.add_node("Gather", hidden, indices, axis=1)
    hidden = graph.add_node("Add", hidden, layers.embed_positions(ENCODER_POSITIONS, positions))
    return AudioEmbedding(hidden, key_bias=graph.add_node("Log", selection.frame_multiplicity))


def _build_convolution(
    layers: LayerBuilder, hidden: str, name: str, *, stride: int, quantize: bool
) -> str:
    """Add a convolution of kernel size 3 and its GELU.

    It is im2col and a matrix product, because some mobile builds lack ConvInteger.
    """
    graph, weights = layers.graph, layers.checkpoint.weights
    kernel, bias = weights[f"{name}.weight"], weights[f"{name}.bias"]
    weight = kernel.transpose(0, 2, 1).reshape(len(kernel), -1)
    scales = None
    if quantize and layers.precision != "float":
        matrix, scales = layers.add_per_channel_initializers(quantize_per_channel(weight, bias))
    else:
        matrix = layers.add_float_matrix(weight.T)
    length = graph.add_node("Gather", graph.add_node("Shape", hidden), 1)
    starts = graph.add_node("Range", 0, length, stride)
    tap_indices = graph.add_node("Add", graph.add_node("Unsqueeze", starts, [1]), [0, 1, 2])
    padded = graph.add_node("Pad", hidden, [0, 1, 0, 0, 1, 0])
    patches = graph.add_node("Gather", padded, tap_indices, axis=1)
    patches = graph.add_node("Reshape", patches, [0, 0, weight.shape[1]])
    return graph.add_node("Gelu", layers.apply_matmul(patches, matrix, scales, bias))


def _build_pair_loudness(
    layers: LayerBuilder, mel: str, uncompressed_count: str, full_window: str
) -> str:
    """Return the mean log-mel level of each pair of uncompressed frames; none for a full window."""
    graph = layers.graph
    mel_by_frame = graph.add_node("Reshape", mel, [-1, 2 * layers.dimensions.mel_bin_count])
    levels = graph.add_node("ReduceMean", mel_by_frame, [1], keepdims=0)
    frame_count = graph.add_node("Where", full_window, 0, uncompressed_count)
    indices = graph.add_node("Range", 0, frame_count, 1)
    last_index = graph.add_node("Sub", graph.add_node("Shape", levels), 1)
    indices = graph.add_node("Min", indices, last_index)
    pair_levels = graph.add_node("Gather", levels, graph.add_node("Reshape", indices, [-1, 2]))
    return graph.add_node("ReduceMean", pair_levels, [1], keepdims=0)
