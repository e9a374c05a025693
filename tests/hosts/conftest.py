"""Fixtures that run real hosts on whisper-tiny. The hosts' packages are installed at first use."""

import shutil
from dataclasses import replace
from functools import cache

import numpy as np
import pytest

from phoneprune_edge.compression.vocabulary import trim_vocabulary
from phoneprune_edge.model.loading import load_model
from phoneprune_edge.model.probing import measure_activation_ranges, profile_padding
from phoneprune_edge.model.whisper import Whisper
from phoneprune_edge.speech.corpus import read_corpora
from phoneprune_export.targets import TARGETS
from phoneprune_export.transforms.padding_compression import (
    PaddingCompressionConfig,
    fit_padding_compression,
)
from phoneprune_export.transforms.smoothquant import apply_smoothquant
from phoneprune_export.weight_names import list_input_projections
from phoneprune_runtime.audio.constants import SAMPLE_RATE
from phoneprune_runtime.audio.reading import read_audio

HEAD_SIZE = 64
KEPT_TEXT_TOKENS = 50_000


def skip_unless_installed(*executables):
    for name in executables:
        if not shutil.which(name):
            pytest.skip(f"requires {name} on the PATH")


def duplicate_first_head(weights, block):
    """Add a copy of the first head of `block`, and halve both so that its output is unchanged."""
    for projection in list_input_projections(block):
        for name in (f"{projection}.weight", f"{projection}.bias"):
            weights[name] = np.concatenate([weights[name], weights[name][:HEAD_SIZE]])
    first_head, other_heads = np.split(weights[f"{block}.out.weight"], [HEAD_SIZE], axis=1)
    weights[f"{block}.out.weight"] = np.hstack([first_head / 2, other_heads, first_head / 2])


@pytest.fixture(scope="session")
def get_target_artifact(tmp_path_factory, samples):
    """Return a cached function from a target's name to its artifact directory.

    Like a pruned model, this one has layers with different head counts and a trimmed vocabulary.
    """
    source = replace(load_model("openai/whisper-tiny"), languages=["en", "ko"])
    padding_profile = profile_padding(
        Whisper(source), [samples], source.special_tokens.build_sot_sequence("en")
    )
    padding_compression = fit_padding_compression(padding_profile, PaddingCompressionConfig(16, 64))

    weights = dict(source.weights)
    duplicate_first_head(weights, "decoder.layers.1.attention")
    duplicate_first_head(weights, "decoder.layers.1.cross")
    checkpoint = replace(source, weights=weights)
    checkpoint, _ = apply_smoothquant(
        checkpoint, measure_activation_ranges(Whisper(checkpoint), [samples])
    )
    special_tokens = np.arange(source.special_tokens.end, len(weights["embedding"]))
    checkpoint = trim_vocabulary(
        checkpoint, np.concatenate([np.arange(KEPT_TEXT_TOKENS), special_tokens])
    )

    @cache
    def export_target(target):
        directory = tmp_path_factory.mktemp(target)
        TARGETS[target].write_artifact(checkpoint, directory, padding_compression)
        return directory

    return export_target


@pytest.fixture(scope="session")
def edge_case_utterances(real_speech):
    """Return (samples, language) of Korean, noise, one sample, and 45 s without a long pause."""
    korean_clips = read_corpora([real_speech / "calibration" / "ko"])
    english_clips = read_corpora([real_speech / "calibration" / "en"])
    english = np.concatenate([read_audio(clip.audio) for clip in english_clips[:8]])
    noise = 1e-3 * np.random.default_rng(0).standard_normal(3 * SAMPLE_RATE, np.float32)
    return [
        (read_audio(korean_clips[0].audio), "ko"),
        (noise, "ko"),
        (english[:1], "en"),
        (english[: 45 * SAMPLE_RATE], "en"),
    ]
