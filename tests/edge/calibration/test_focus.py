"""The focus score and its temporal mask."""

from dataclasses import replace

import pytest
import torch

from phoneprune_edge.calibration.focus import compute_focus_scores, cut_excerpts
from phoneprune_edge.calibration.triplets import select_triplets
from phoneprune_edge.model.hardware import create_calibration_model
from phoneprune_edge.phonetics.contrasts import load_contrast_tables
from phoneprune_edge.speech.utterances import Utterance
from phoneprune_export.transforms.padding_compression import NO_PADDING_COMPRESSION
from tests.tiny_models import make_aligned_words


@pytest.fixture(scope="module")
def excerpts(checkpoint, clip, samples):
    speech = {"en": [Utterance(clip, samples, words=make_aligned_words(7))]}
    (triplet,), _ = select_triplets(speech, load_contrast_tables(), count=1)
    return cut_excerpts(triplet, checkpoint, NO_PADDING_COMPRESSION)


def decode_masked_labels(excerpt):
    return bytes(excerpt.tokens[position + 1] for position in excerpt.word_positions)


def test_the_temporal_mask_covers_the_phone_and_its_word(excerpts):
    target, _, distractor = excerpts
    assert target.phone_frames == range(10, 16)  # the t of "latter", from 0.2 to 0.3 s
    assert decode_masked_labels(target) == b" latter"
    assert decode_masked_labels(distractor) == b" ladder"


def test_only_masked_frames_contribute_to_the_focus_score(checkpoint, excerpts):
    """With a single distinct masked frame, each matrix's gradient is one outer product."""
    model = create_calibration_model(checkpoint)
    input_means = dict.fromkeys(model.get_linear_layers(), 0)

    def compute_score(triplet):
        scores = dict(compute_focus_scores(model, [triplet], input_means))
        return scores["encoder.layers.0.feed.up"].values.float()

    single_frame_score = compute_score([replace(excerpts[0], phone_frames=range(10, 11))] * 3)
    score = compute_score(excerpts)
    assert torch.linalg.matrix_rank(single_frame_score, rtol=0.02) == 1
    assert torch.linalg.matrix_rank(score, rtol=0.02) > 1
    assert float(score.mean()) == pytest.approx(1, abs=0.02)
