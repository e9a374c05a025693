"""SmoothQuant for the encoder, whose activations are quantized to 8 bits per tensor at run time.

Each activation channel is shifted and rescaled in the parameters of its producer, and the
matrices that consume it apply the inverse. The float model's output does not change, and zero
weights stay zero.
"""

from dataclasses import dataclass, replace

import numpy as np

from phoneprune_export.arrays import FloatArray
from phoneprune_export.checkpoint import Checkpoint
from phoneprune_export.dimensions import ModelDimensions
from phoneprune_export.weight_names import list_input_projections


@dataclass(frozen=True)
class ChannelRange:
    """The minimum and maximum of each channel of an activation."""

    low: FloatArray
    high: FloatArray


@dataclass(frozen=True)
class ChannelTransform:
    """The output of `producer` becomes (output - shift) / scale, which `consumers` invert."""

    producer: str  # a layer normalization or a matrix
    consumers: list[str]  # matrices
    shift: FloatArray
    scale: FloatArray


def apply_smoothquant(
    checkpoint: Checkpoint, ranges: dict[str, ChannelRange]
) -> tuple[Checkpoint, list[ChannelTransform]]:
    """Return the smoothed checkpoint, and the transforms in the order of their application.

    `ranges` holds the range of each matrix's input on speech, by matrix name.
    """
    weights, transforms = dict(checkpoint.weights), []
    for producer, consumers in _list_consumers_by_producer(checkpoint.dimensions).items():
        input_range = ranges[consumers[0]]
        consumer_weight = np.concatenate([weights[f"{name}.weight"] for name in consumers])
        transform = ChannelTransform(
            producer,
            consumers,
            shift=(input_range.low + input_range.high) / 2,
            scale=_compute_smoothing_scale(input_range.high - input_range.low, consumer_weight),
        )
        _apply_transform(weights, transform)
        transforms.append(transform)
    return replace(checkpoint, weights=weights, is_smoothed=True), transforms


def _list_consumers_by_producer(dimensions: ModelDimensions) -> dict[str, list[str]]:
    consumers = {}
    for layer in dimensions.encoder_layers:
        attention, feed_forward = f"{layer}.attention", f"{layer}.feed"
        consumers[f"{attention}.norm"] = list_input_projections(attention)
        consumers[f"{attention}.value"] = [f"{attention}.out"]
        consumers[f"{feed_forward}.norm"] = list_input_projections(feed_forward)
    consumers["encoder.norm"] = []
    for layer in dimensions.decoder_layers:
        consumers["encoder.norm"] += [f"{layer}.cross.key", f"{layer}.cross.value"]
    return consumers


def _apply_transform(weights: dict[str, FloatArray], transform: ChannelTransform) -> None:
    producer, shift, scale = transform.producer, transform.shift, transform.scale
    weights[f"{producer}.weight"] = (weights[f"{producer}.weight"].T / scale).T
    weights[f"{producer}.bias"] = (weights[f"{producer}.bias"] - shift) / scale
    for consumer in transform.consumers:
        weight = weights[f"{consumer}.weight"]
        weights[f"{consumer}.bias"] = weights[f"{consumer}.bias"] + weight @ shift
        weights[f"{consumer}.weight"] = weight * scale


def _compute_smoothing_scale(range_widths: FloatArray, weight: FloatArray) -> FloatArray:
    """Return the scale of each channel for a migration strength of 0.5."""
    column_norms = np.linalg.norm(weight, axis=0)
    scale = np.sqrt(_clip_small_values(range_widths) / _clip_small_values(column_norms))
    return (scale / np.median(scale)).astype(np.float32)


def _clip_small_values(magnitudes: FloatArray) -> FloatArray:
    """Bound the amplification of a channel that was nearly inactive on the calibration speech."""
    return magnitudes.clip(min=0.25 * float(np.median(magnitudes)) + 1e-6)
