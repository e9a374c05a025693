"""Compact forms of the constants that are not quantized matrices: computed, or finely rounded."""

import numpy as np

from phoneprune_export.arrays import FloatArray
from phoneprune_export.graphs.builder import GraphBuilder
from phoneprune_export.graphs.entropy_coding import add_codes, add_scales
from phoneprune_export.quantization import (
    compute_grid_exponents,
    compute_grid_scales,
    compute_scales,
)

_MAX_TIMESCALE = 10_000  # of Whisper's sinusoids, in positions per radian
_SINUSOID_SCALE = 1 / 127


def add_rounded_matrix(graph: GraphBuilder, matrix: FloatArray, steps_per_rms: float) -> str:
    """Add a float32 constant that is stored as entropy-coded integers, with a step for each column.

    The step is the RMS of `matrix` over `steps_per_rms`, or larger where int8 codes require it.
    """
    rms = np.sqrt(np.mean(np.square(matrix)))
    max_magnitudes = np.abs(matrix).max(axis=0)
    steps = compute_scales(np.maximum(max_magnitudes, 127 * rms / steps_per_rms))
    steps = compute_grid_scales(np.ceil(compute_grid_exponents(steps)))
    codes = np.rint(matrix / steps).astype(np.int8)

    def build_matrix(record: GraphBuilder) -> list[str]:
        values = record.add_cast(add_codes(record, codes), np.float32)
        return [record.add_node("Mul", values, add_scales(record, steps))]

    return graph.add_derived_constants(build_matrix)[0]


def add_encoder_positions(graph: GraphBuilder, table: FloatArray) -> tuple[str, float]:
    """Return the int8 codes of `table` and their scale. Whisper's sinusoids take no storage."""
    position_count, width = table.shape
    angles = np.outer(np.arange(position_count), _compute_frequencies(width))
    sinusoids = np.hstack([np.sin(angles), np.cos(angles)])
    if table.shape != sinusoids.shape or np.abs(table - sinusoids).max() > _SINUSOID_SCALE / 2:
        scale = float(np.abs(table).max()) / 127 or 1.0
        return graph.add_constant(np.rint(table / scale).astype(np.int8)), scale

    def build_codes(record: GraphBuilder) -> list[str]:
        values = _build_sinusoids(record, position_count, width)
        values = record.add_node("Mul", values, 1 / _SINUSOID_SCALE)
        return [record.add_node("QuantizeLinear", values, 1.0, np.int8(0))]

    return graph.add_derived_constants(build_codes)[0], _SINUSOID_SCALE


def _compute_frequencies(width: int) -> np.ndarray:
    """Return the radians per position of each sinusoid."""
    return np.geomspace(1, 1 / _MAX_TIMESCALE, width // 2)


def _build_sinusoids(record: GraphBuilder, position_count: int, width: int) -> str:
    """Return the sines, then the cosines, of each position.

    Sin and Cos round differently on different hosts. So this starts from positions 0 and 1, and
    doubles the table by rotating all of it by the angle of its last row.
    """
    angles = np.outer([0, 1], _compute_frequencies(width))
    sines, cosines = (record.add_constant(f(angles).astype(np.float32)) for f in (np.sin, np.cos))
    for _ in range((position_count - 2).bit_length()):
        last_sines, last_cosines = (record.add_node("Gather", t, -1) for t in (sines, cosines))
        rotated_sines = record.add_node(
            "Add",
            record.add_node("Mul", sines, last_cosines),
            record.add_node("Mul", cosines, last_sines),
        )
        rotated_cosines = record.add_node(
            "Sub",
            record.add_node("Mul", cosines, last_cosines),
            record.add_node("Mul", sines, last_sines),
        )
        sines, cosines = (
            record.add_node("Concat", record.add_node("Slice", table, [0], [-1]), rotated, axis=0)
            for table, rotated in ((sines, rotated_sines), (cosines, rotated_cosines))
        )
    table = record.add_node("Concat", sines, cosines, axis=1)
    return record.add_node("Slice", table, [0], [position_count])
