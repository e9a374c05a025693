"""Downmix to mono, with weights that adapt where fixed ones would cancel or drop speech."""

from collections import deque
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

_BLOCKS_PER_SECOND = 20  # the weights are constant within a block
_ANALYSIS_RATE = 4_000
_MIN_POWER = 1e-8  # -80 dBFS: dither and digital silence never change the weights
_INVERTED_CORRELATION = -0.9  # in one block
_INVERTED_MEAN_CORRELATION = -0.5  # over _HISTORY_BLOCKS, for inverted speech in noise
_IN_PHASE_CORRELATION = 0.3
_HISTORY_BLOCKS = 10
_MIN_SPEECH_BAND_RATIO = 0.3  # the band-pass filter's power gain is 0.14 at 120 Hz
_MIN_GAIN = 0.14  # just below FFmpeg's weight for a surround channel of 5.1
_MAX_MASKING_GAIN = 10  # a zero-weight channel 20 dB below the mix is still boosted
_BOOSTED_WEIGHT = 0.5
_BOOST_BLOCKS = 2 * _BLOCKS_PER_SECOND


class Downmixer:
    """Mix `[channels, samples]` to mono. The output does not depend on the input's chunking.

    The default weights are FFmpeg's for `layout`, or the mean without one. A channel that is
    anti-correlated with the loudest one is inverted, and one that the mix masks is boosted.
    """

    def __init__(self, channel_count: int, sample_rate: int, layout: str | None = None) -> None:
        self._default_weights = _compute_default_weights(channel_count, layout)
        self._masking_gains = np.where(self._default_weights > 0, _MIN_GAIN, _MAX_MASKING_GAIN)
        self._block_size = sample_rate // _BLOCKS_PER_SECOND
        self._stride = max(sample_rate // _ANALYSIS_RATE, 1)
        self._partial_block = np.empty((channel_count, 0), np.float32)
        self._signs = np.ones(channel_count, np.float32)
        self._correlations: deque[NDArray[np.float32]] = deque(maxlen=_HISTORY_BLOCKS)
        self._remaining_boost_blocks = np.zeros(channel_count, int)
        self._weights = self._default_weights

    def mix(self, channels: NDArray[np.float32]) -> NDArray[np.float32]:
        """Return the mix of each complete block, and buffer the remainder."""
        if len(channels) == 1:
            return channels[0]
        if self._partial_block.size:
            channels = np.concatenate([self._partial_block, channels], axis=1)
        sample_count = channels.shape[1] // self._block_size * self._block_size
        self._partial_block = channels[:, sample_count:].copy()
        if not sample_count:
            return np.empty(0, np.float32)
        blocks = channels[:, :sample_count].reshape(len(channels), -1, self._block_size)
        weights = self._compute_weights(blocks)
        self._weights = weights[-1]
        return _sum_channels(blocks, weights.T[:, :, None]).ravel()

    def flush(self) -> NDArray[np.float32]:
        """Return the mix of the buffered partial block, with the last block's weights."""
        channels, self._partial_block = self._partial_block, self._partial_block[:, :0]
        return _sum_channels(channels, self._weights)

    def _compute_weights(self, blocks: NDArray[np.float32]) -> NDArray[np.float32]:
        """Return `[blocks, channels]` weights for `[channels, blocks, samples]`."""
        # Aliasing does not bias a covariance, so decimation needs no low-pass filter.
        decimated = np.ascontiguousarray(blocks[:, :, :: self._stride].transpose(1, 0, 2))
        band = decimated[:, :, 2:] - decimated[:, :, :-2]  # nulls DC, and peaks near 1 kHz
        covariances = band @ band.transpose(0, 2, 1) / band.shape[2]
        powers = covariances.diagonal(axis1=1, axis2=2)
        deviations = np.sqrt(np.where(powers > _MIN_POWER, powers, np.inf))
        correlations = covariances / deviations[:, :, None] / deviations[:, None, :]
        signs = self._update_signs(correlations, powers.argmax(axis=1))

        weights = signs * self._default_weights
        mix_powers = (weights[:, :, None] * covariances * weights[:, None, :]).sum(axis=(1, 2))
        is_masked = powers * self._masking_gains**2 > mix_powers[:, None]
        is_masked &= powers > _MIN_POWER
        if is_masked.any() or self._remaining_boost_blocks.any():
            is_masked &= powers > _MIN_SPEECH_BAND_RATIO * decimated.var(axis=2)
            for index, is_block_masked in enumerate(is_masked):
                remaining_blocks = np.where(
                    is_block_masked, _BOOST_BLOCKS, self._remaining_boost_blocks - 1
                )
                self._remaining_boost_blocks = remaining_blocks.clip(0)
                weights[index] = np.where(
                    remaining_blocks > 0, signs[index] * _BOOSTED_WEIGHT, weights[index]
                )
        return weights

    def _update_signs(
        self, correlations: NDArray[np.float32], loudest_channels: NDArray[np.intp]
    ) -> NDArray[np.float32]:
        """Return each block's channel polarities. Hysteresis holds them through pauses."""
        signs = np.ones(correlations.shape[:2], np.float32)
        if self._signs.min() > 0 and correlations.min() >= _INVERTED_MEAN_CORRELATION:
            self._correlations.extend(correlations[-_HISTORY_BLOCKS:])
            return signs
        for index, reference in enumerate(loudest_channels):
            self._correlations.append(correlations[index])
            correlation = correlations[index, reference]
            was_inverted = self._signs != self._signs[reference]
            is_inverted = was_inverted & (correlation < _IN_PHASE_CORRELATION)
            if correlation.min() < _INVERTED_MEAN_CORRELATION:
                history = (matrix[reference] for matrix in self._correlations)
                mean_correlation = sum(history) / _HISTORY_BLOCKS
                is_inverted |= correlation < _INVERTED_CORRELATION
                is_inverted |= (
                    np.maximum(correlation, mean_correlation) < _INVERTED_MEAN_CORRELATION
                )
            signs[index, is_inverted != is_inverted[0]] = -1  # channel 0 keeps its polarity
            self._signs = signs[index]
        return signs


def _sum_channels(
    channels: NDArray[np.float32], weights: NDArray[np.float32]
) -> NDArray[np.float32]:
    """Accumulate in channel order: a BLAS product's rounding would depend on the chunk size."""
    mono = channels[0] * weights[0]
    for channel, weight in zip(channels[1:], weights[1:], strict=True):
        mono += channel * weight
    return mono


@lru_cache(maxsize=16)
def _compute_default_weights(channel_count: int, layout: str | None) -> NDArray[np.float32]:
    """Return FFmpeg's mono downmix coefficients, or the mean if it has none for `layout`."""
    uniform_weights = np.full(channel_count, 1 / channel_count, np.float32)
    if layout is None or channel_count <= 2:
        return uniform_weights
    import av

    try:
        impulses = np.eye(channel_count, dtype=np.float32).reshape(1, -1)
        frame = av.AudioFrame.from_ndarray(impulses, "flt", layout)
        frame.sample_rate = _ANALYSIS_RATE
        # rematrix_maxval=1 normalizes the coefficients to a sum of 1.
        resampler = av.AudioResampler("flt", "mono", options={"rematrix_maxval": "1"})
        return np.array(resampler.resample(frame)[0].to_ndarray()[0], np.float32)
    except (av.FFmpegError, ValueError):
        return uniform_weights
