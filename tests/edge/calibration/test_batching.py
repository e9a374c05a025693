"""The batched forward pass of calibration."""

import torch

from phoneprune_edge.model.whisper import ModelInput, Whisper


def test_batched_logits_equal_those_of_each_sequence_alone(statistics, samples):
    model = Whisper(statistics.checkpoint)
    batch = [
        ModelInput(samples, [1, 2, 3], statistics.padding_compression),
        ModelInput(samples[:9000], [4, 5], padding_compression=None),
    ]
    expected = [
        model.compute_logits(item.samples, item.tokens, item.padding_compression) for item in batch
    ]
    audio, text, context = model.embed(batch)
    logits = model.decode(text, model.encode(audio, context))
    torch.testing.assert_close(logits, torch.cat(expected))
