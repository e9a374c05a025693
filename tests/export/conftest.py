from dataclasses import replace

import numpy as np
import pytest

from phoneprune_edge.model.probing import measure_activation_ranges, profile_padding
from phoneprune_edge.model.whisper import Whisper
from phoneprune_export.transforms.padding_compression import (
    PaddingCompressionConfig,
    fit_padding_compression,
)


@pytest.fixture(scope="package")
def padding_compression(checkpoint, samples):
    sot_sequence = checkpoint.special_tokens.build_sot_sequence("en")
    profile = profile_padding(Whisper(checkpoint), [samples], sot_sequence)
    config = PaddingCompressionConfig(margin_frames=16, representative_count=32)
    return fit_padding_compression(profile, config)


@pytest.fixture(scope="package")
def activation_ranges(checkpoint, samples):
    return measure_activation_ranges(Whisper(checkpoint), [samples])


@pytest.fixture(scope="package")
def masked_checkpoint(checkpoint):
    """A checkpoint with 50% random sparsity, and with some dead neurons and heads."""
    generator = np.random.default_rng(0)
    masks = {
        f"{name}.weight": generator.random(layer.weight.shape) < 0.5
        for name, layer in Whisper(checkpoint).get_linear_layers().items()
    }
    masks["encoder.layers.0.feed.up.weight"][:5] = False
    masks["decoder.layers.1.feed.out.weight"][:, :3] = False
    masks["encoder.layers.1.attention.value.weight"][:16] = False
    masks["decoder.layers.0.attention.out.weight"][:, 16:] = False
    masks["decoder.layers.1.cross.out.weight"][:] = False
    weights = {name: weight * masks.get(name, True) for name, weight in checkpoint.weights.items()}
    return replace(checkpoint, weights=weights, masks=masks)
