"""Measure the K-FAC factors of every linear layer on the calibration examples."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor, nn

from phoneprune_edge.calibration.covariance import CovarianceAccumulator
from phoneprune_edge.calibration.examples import (
    CalibrationExample,
    Condition,
    get_token_weights,
    make_batches,
)
from phoneprune_edge.calibration.factors import EmbeddingStatistics, KfacFactors, KroneckerFactor
from phoneprune_edge.calibration.tracing import group_layers_by_memory, trace_gradients
from phoneprune_edge.common.progress import track_progress
from phoneprune_edge.model.hardware import get_device
from phoneprune_edge.model.whisper import Whisper
from phoneprune_export.weight_names import EMBEDDING
from phoneprune_runtime.audio.constants import WINDOW_SAMPLES
from phoneprune_runtime.process import trim_heap

# Added to each position's weight, whose mean is 1: a position without gradient must not drift.
_POSITION_WEIGHT_FLOOR = 0.1
_SOT_PREDICTION_COUNT = 3  # predictions that precede the first text token
_CONDITIONS_WITHOUT_PLAIN_TEXT = {Condition.TIMESTAMPS, Condition.SILENCE, Condition.NOISE}


class _EmbeddingAccumulator:
    """Sums of the output projection's inputs, and of the predicted distributions."""

    def __init__(self, model: Whisper, examples: Sequence[CalibrationExample]) -> None:
        vocabulary_size, width = model.projection.shape
        self._hidden_states = CovarianceAccumulator(EMBEDDING, width, examples)
        self._probability_sums = torch.zeros(vocabulary_size, device=get_device())
        self._entropy_sum = self._text_token_weight = 0.0

    def add(
        self, batch: Sequence[CalibrationExample], hidden_states: Tensor, probabilities: Tensor
    ) -> None:
        token_weights = get_token_weights(batch)
        self._hidden_states.add(hidden_states, token_weights)
        self._probability_sums += token_weights @ probabilities
        token_counts = [len(example.tokens) for example in batch]
        entropies = torch.special.entr(probabilities).sum(1).split(token_counts)
        for example, entropy in zip(batch, entropies, strict=True):
            if example.conditions.isdisjoint(_CONDITIONS_WITHOUT_PLAIN_TEXT):
                text_entropy = entropy[example.prompt_length + _SOT_PREDICTION_COUNT :]
                self._entropy_sum += example.weight * float(text_entropy.sum())
                self._text_token_weight += example.weight * len(text_entropy)

    def compute_statistics(self) -> EmbeddingStatistics:
        moments = self._hidden_states.compute_moments()
        second_moment = moments.covariance + moments.mean.outer(moments.mean)
        entropy = self._entropy_sum / self._text_token_weight if self._entropy_sum else 1.0
        return EmbeddingStatistics(
            input_factor=KroneckerFactor.from_covariance(second_moment),
            input_mean=moments.mean,
            token_probabilities=self._probability_sums / self._hidden_states.total_weight,
            token_count=self._hidden_states.total_weight,
            entropy=torch.tensor(entropy),
        )


def compute_kfac_factors(
    model: Whisper, examples: Sequence[CalibrationExample]
) -> Iterator[tuple[str, KfacFactors | EmbeddingStatistics]]:
    """Yield the embedding's statistics, then each linear layer's factors, by name.

    This is the longest step of a build: a forward and a backward pass over all `examples`, for each
    group of layers that fits in memory.
    """
    for pass_index, layers in enumerate(group_layers_by_memory(model)):
        embedding = _EmbeddingAccumulator(model, examples) if pass_index == 0 else None
        inputs, gradient_moments = _accumulate_moments(model, examples, layers, embedding)
        if embedding:
            yield EMBEDDING, embedding.compute_statistics()
        for name in track_progress(layers, "Eigendecomposing K-FAC factors"):
            moments = inputs.pop(name).compute_moments()
            input_factor = KroneckerFactor.from_covariance(moments.covariance)
            output_factor = KroneckerFactor.from_covariance(gradient_moments.pop(name))
            yield name, KfacFactors(input_factor, output_factor, moments.mean)


def _accumulate_moments(
    model: Whisper,
    examples: Sequence[CalibrationExample],
    layers: dict[str, nn.Linear],
    embedding: _EmbeddingAccumulator | None,
) -> tuple[dict[str, CovarianceAccumulator], dict[str, Tensor]]:
    """Return each layer's input sums, and the summed outer products of its output gradients."""
    input_sums, gradient_moments = {}, {}
    for name, layer in layers.items():
        input_sums[name] = CovarianceAccumulator(name, layer.in_features, examples)
        # Feed-forward neurons activate independently, so a diagonal describes their gradients.
        is_diagonal = layer.out_features > layer.in_features
        shape = [layer.out_features] if is_diagonal else [layer.out_features, layer.out_features]
        gradient_moments[name] = torch.zeros(shape, device=get_device())

    def accumulate_layer(name: str, inputs: Tensor, gradient: Tensor) -> None:
        # Positions are weighted by their gradient's norm, which is less noisy than its square.
        norms = torch.linalg.vector_norm(gradient, dim=1).float()
        input_sums[name].add(inputs, norms / (norms.mean() + 1e-30) + _POSITION_WEIGHT_FLOOR)
        if gradient_moments[name].ndim == 1:
            gradient_moments[name] += gradient.square().sum(0)
        else:
            gradient_moments[name] += gradient.T @ gradient

    hidden_states: list[Tensor] = []

    def record_hidden_states(_module: nn.Module, _inputs: object, output: Tensor) -> None:
        hidden_states.append(output.detach())

    generator = torch.Generator(get_device()).manual_seed(0)
    with model.decoder_norm.register_forward_hook(record_hidden_states):
        for batch in track_progress(make_batches(examples), "Accumulating K-FAC factors"):
            if any(map(_has_long_window, batch)):
                trim_heap()  # its attention scores do not fit in the fragmented heap
            logits, _ = trace_gradients(model, batch, layers, accumulate_layer)
            probabilities = logits.detach().softmax(-1)
            if embedding:
                embedding.add(batch, hidden_states[-1], probabilities)
            hidden_states.clear()
            logit_gradient = _sample_fisher_gradient(probabilities, generator)
            logits.backward(logit_gradient.mul_(get_token_weights(batch).sqrt()[:, None]))
    return input_sums, gradient_moments


def _has_long_window(example: CalibrationExample) -> bool:
    return example.padding_compression is None or len(example.samples) > WINDOW_SAMPLES / 2


def _sample_fisher_gradient(probabilities: Tensor, generator: torch.Generator) -> Tensor:
    """Return a random logit gradient whose covariance is the Fisher information, diag(p) − p·pᵀ.

    It needs no labels, and unlike a sampled label it has a component for every token.
    """
    noise = torch.randn(probabilities.shape, generator=generator, device=get_device())
    direction = noise.mul_(probabilities.sqrt())
    return direction - probabilities * direction.sum(-1, keepdim=True)
