"""The SparseGPT baseline."""

import torch

from phoneprune_edge.compression.sparsegpt import prune_with_sparsegpt


def test_a_hessian_that_bfloat16_made_indefinite_gives_bounded_weights(layer):
    inputs = layer.inputs.clone()
    inputs[:, :4] = inputs[:, :1] * torch.tensor([310, 470, 530, 690])
    hessian = inputs.T.cov().bfloat16().float()
    assert torch.linalg.eigvalsh(hessian)[0] < -0.01 * hessian.diagonal().mean()
    assert prune_with_sparsegpt(layer.weight, hessian, sparsity=0.5).abs().max() < 20
