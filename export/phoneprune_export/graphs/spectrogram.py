"""The Hann-windowed power spectrogram, as matrix products: much faster than the STFT operator."""

import math

import numpy as np

from phoneprune_export.graphs.builder import GraphBuilder


def build_power_spectrogram(
    graph: GraphBuilder, signals: str, fft_samples: int, hop_samples: int
) -> str:
    """Return [signals, frames, bins] for `signals`, [signals, samples].

    The last frame must end with the last sample. The window is symmetric about a frame's centre.
    So the real part of the DFT depends only on the sums of mirrored samples, and the imaginary part
    only on their differences, which halves the products.
    """
    half_samples = fft_samples // 2
    block_samples = math.gcd(half_samples, hop_samples)  # Gather is slow for single samples
    blocks_per_half, blocks_per_hop = half_samples // block_samples, hop_samples // block_samples
    # From the first frame's centre to the end, and from the last frame's centre backwards.
    forward = graph.add_node("Slice", signals, [half_samples], [np.iinfo(np.int64).max], [1])
    backward = graph.add_node("Slice", signals, [-half_samples], [0], [1], [-1])
    forward, backward = (
        graph.add_node("Reshape", samples, [0, -1, block_samples])
        for samples in (forward, backward)
    )
    block_count = graph.add_node("Gather", graph.add_node("Shape", forward), 1)
    last_start = graph.add_node("Sub", block_count, blocks_per_half)
    backward_starts = graph.add_node("Range", last_start, -1, -blocks_per_hop)
    forward_starts = graph.add_node("Sub", last_start, backward_starts)

    def gather_halves(blocks: str, starts: str) -> str:
        starts = graph.add_node("Unsqueeze", starts, [1])
        indices = graph.add_node("Add", starts, np.arange(blocks_per_half))
        halves = graph.add_node("Gather", blocks, indices, axis=1)
        return graph.add_node("Reshape", halves, [0, 0, half_samples])

    halves = gather_halves(forward, forward_starts), gather_halves(backward, backward_starts)
    cosines, sines = _build_half_bases(graph, fft_samples)
    real = graph.add_node("MatMul", graph.add_node("Add", *halves), cosines)
    imaginary = graph.add_node("MatMul", graph.add_node("Sub", *halves), sines)
    squares = [graph.add_node("Mul", part, part) for part in (real, imaginary)]
    return graph.add_node("Add", *squares)


def _build_half_bases(graph: GraphBuilder, fft_samples: int) -> tuple[str, str]:
    """Return the windowed cosines and sines, each [distance from the centre, bins].

    The graph stores one period of the cosine and derives the rest.
    """
    half_samples = fft_samples // 2
    cosine = np.cos(2 * np.pi * np.arange(fft_samples) / fft_samples).astype(np.float32)
    window = (1 + cosine[:half_samples, None]) / 2
    window[0] /= 2  # the centre sample is in both halves
    bins = graph.add_node("Range", 0, half_samples + 1, 1)
    cosine_phases = graph.add_node("Mul", np.arange(half_samples)[:, None], bins)
    sine_phases = graph.add_node("Add", cosine_phases, fft_samples // 4)
    cosines, sines = (
        graph.add_node("Gather", cosine, graph.add_node("Mod", phases, fft_samples))
        for phases in (cosine_phases, sine_phases)
    )
    return graph.add_node("Mul", cosines, window), graph.add_node("Mul", sines, window)
