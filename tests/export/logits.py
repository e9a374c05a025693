"""Teacher-forced logits from the torch model and from exported graphs, and their comparison."""

import numpy as np
import torch

from phoneprune_edge.model.whisper import Whisper
from phoneprune_runtime.inference.decoder_state import DecoderState

TEXT_TOKENS = list(b"twelve bytes")


def list_decoder_steps(checkpoint):
    """Return each step's tokens: the SOT sequence as the prefill, then one text token a step."""
    return [checkpoint.special_tokens.build_sot_sequence("en"), *([token] for token in TEXT_TOKENS)]


def compute_engine_logits(engine, checkpoint, samples):
    decoder = DecoderState(engine, engine.encode([samples], False))
    steps = list_decoder_steps(checkpoint)
    return np.concatenate([decoder.run_step([tokens])[0][0].copy() for tokens in steps])


def compute_torch_logits(checkpoint, samples, padding_compression=None):
    tokens = checkpoint.special_tokens.build_sot_sequence("en") + TEXT_TOKENS
    return Whisper(checkpoint).compute_logits(samples, tokens, padding_compression).numpy()


def assert_logprobs_close(actual_logits, expected_logits, tolerance):
    """Compare the distributions over the tokens that `actual_logits` does not suppress."""
    is_allowed = ~np.isneginf(actual_logits)
    assert is_allowed[:, 100].all()  # an arbitrary text token
    actual, expected = (
        torch.tensor(np.where(is_allowed, logits, -np.inf)).log_softmax(-1)
        for logits in (actual_logits, expected_logits)
    )
    np.testing.assert_allclose(actual[is_allowed], expected[is_allowed], atol=tolerance)
