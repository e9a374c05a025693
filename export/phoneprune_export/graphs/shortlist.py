"""A variable-rate embedding, and its output projection by a shortlist with exact rescoring.

A low-rank 8-bit product approximates every logit. The tokens with the highest approximations are
the *shortlist*, whose logits are then replaced by exact products with the embedding's rows. The
other tokens have little probability in total, and keep their approximations.
"""

from dataclasses import dataclass
from functools import partial

import numpy as np
from numpy.typing import NDArray

from phoneprune_export.arrays import BoolArray, FloatArray
from phoneprune_export.checkpoint import Checkpoint
from phoneprune_export.graphs.builder import GraphBuilder
from phoneprune_export.graphs.entropy_coding import add_codes, add_scales
from phoneprune_export.graphs.layers import LayerBuilder
from phoneprune_export.graphs.suppression import AFTER_SOT, Suppression
from phoneprune_export.quantization import NON_SATURATING_RANGE, QuantizedTensor
from phoneprune_export.weight_names import (
    EMBEDDING,
    SHORTLIST_STATE_FACTOR,
    SHORTLIST_TAIL_BIAS,
    SHORTLIST_TOKEN_FACTOR,
)

SHORTLIST_LENGTH = 256
_REQUIRED_TOKEN_BIAS = 1e6  # puts a token on the shortlist, where rescoring removes the bias
_MAX_CHUNK_CODES = 1 << 20  # bounds the memory of expansion
_MAX_EXACT_INTEGER = 1 << 24  # in float32


@dataclass(frozen=True)
class ShortlistEmbedding:
    """The initializers of a tied variable-rate embedding and of its low-rank approximation."""

    layers: LayerBuilder
    codes: str  # int8 [vocabulary, width]
    token_scales: str  # [vocabulary]
    input_scales: str  # [width]
    state_factor: str  # [width, rank]
    low_rank_codes: str  # int8 [rank, vocabulary], with a scale of 1

    def look_up(self, tokens: str) -> str:
        """Return the embeddings of `tokens`, [sequences, tokens, width]."""
        graph = self.layers.graph
        codes, scales = self._gather_rows(tokens)
        embeddings = graph.add_node("Mul", codes, graph.add_node("Unsqueeze", scales, [2]))
        return graph.add_node("Mul", embeddings, self.input_scales)

    def project_to_logits(self, hidden: str, suppression: Suppression) -> str:
        layers, graph = self.layers, self.layers.graph
        is_required = _mark_required_tokens(layers.checkpoint, suppression.masks.shape)
        length = min(max(SHORTLIST_LENGTH, 2 * is_required.sum()), is_required.shape[1])
        tail_bias = layers.checkpoint.weights.get(SHORTLIST_TAIL_BIAS, 0.0)
        allowed_bias = graph.add_node("Where", is_required, _REQUIRED_TOKEN_BIAS, tail_bias)
        reduced = graph.add_node("MatMul", hidden, self.state_factor)
        scores = layers.apply_matmul(reduced, self.low_rank_codes, graph.add_constant(1.0))
        scores = graph.add_node("Add", scores, suppression.build_bias(graph, allowed_bias))
        top_scores, shortlist = graph.add_multi_output_node("TopK", 2, scores, [length], sorted=0)

        codes, scales = self._gather_rows(shortlist)
        columns = graph.add_node("Unsqueeze", graph.add_node("Mul", hidden, self.input_scales), [3])
        products = graph.add_node("Squeeze", graph.add_node("MatMul", codes, columns), [3])
        logits = graph.add_node("Mul", products, scales)
        if length > (~suppression.masks).sum(axis=1).min():  # it may hold suppressed tokens
            logits = graph.add_node("Where", graph.add_node("IsInf", top_scores), -np.inf, logits)
        return graph.add_node("ScatterElements", scores, shortlist, logits, axis=2)

    def _gather_rows(self, tokens: str) -> tuple[str, str]:
        """Return the float32 codes and the scales of `tokens`."""
        graph = self.layers.graph
        codes = graph.add_cast(graph.add_node("Gather", self.codes, tokens), np.float32)
        return codes, graph.add_node("Gather", self.token_scales, tokens)


def add_shortlist_embedding(layers: LayerBuilder) -> ShortlistEmbedding:
    """Add the checkpoint's variable-rate embedding. Without shortlist factors the rank is full."""
    graph, weights = layers.graph, layers.checkpoint.weights
    embedding = layers.checkpoint.quantized_tensors[EMBEDDING]
    assert embedding.input_scales is not None
    identity = np.eye(layers.dimensions.model_width, dtype=np.float32)
    token_factor = weights.get(SHORTLIST_TOKEN_FACTOR, identity) * embedding.input_scales
    factor_codes, factor_scales = _quantize_token_factor(token_factor)
    multipliers = _compute_multipliers(embedding, factor_codes)
    codes, token_scales, low_rank_codes = graph.add_derived_constants(
        partial(_expand_embedding, embedding, factor_codes, multipliers)
    )
    state_factor = weights.get(SHORTLIST_STATE_FACTOR, identity).T.astype(np.float16)
    state_factor_value = graph.add_node(
        "Mul", graph.add_cast(state_factor, np.float32), factor_scales / multipliers
    )
    input_scales = graph.add_constant(embedding.input_scales)
    return ShortlistEmbedding(
        layers, codes, token_scales, input_scales, state_factor_value, low_rank_codes
    )


def _mark_required_tokens(checkpoint: Checkpoint, shape: tuple[int, ...]) -> BoolArray:
    """Return, as [rules, vocabulary], the tokens whose logits hosts read even if they are low."""
    special_tokens, is_required = checkpoint.special_tokens, np.zeros(shape, bool)
    is_required[AFTER_SOT, list(special_tokens.languages.values())] = True
    if special_tokens.no_speech is not None:
        is_required[AFTER_SOT, special_tokens.no_speech] = True
    return is_required


def _quantize_token_factor(factor: FloatArray) -> tuple[NDArray[np.int8], FloatArray]:
    """Return codes [rank, width] whose float32 products with int8 rows are exact, and scales."""
    max_code = min(127, _MAX_EXACT_INTEGER // (128 * factor.shape[1]))
    scales = np.abs(factor).max(axis=1).clip(min=1e-30) / max_code
    return np.rint(factor / scales[:, None]).astype(np.int8), scales


def _list_chunks(embedding: QuantizedTensor) -> list[slice]:
    token_count, width = embedding.codes.shape
    row_count = max(_MAX_CHUNK_CODES // width, 1)
    return [slice(start, start + row_count) for start in range(0, token_count, row_count)]


def _compute_multipliers(embedding: QuantizedTensor, factor_codes: NDArray[np.int8]) -> FloatArray:
    """Return the factors, [rank], that bring the low-rank table into `NON_SATURATING_RANGE`."""
    max_magnitudes = np.zeros(len(factor_codes), np.float32)
    for rows in _list_chunks(embedding):
        table = embedding.codes[rows].astype(np.float32) @ factor_codes.T * embedding.scales[rows]
        max_magnitudes = np.maximum(max_magnitudes, np.abs(table).max(axis=0))
    max_magnitudes[max_magnitudes == 0] = 1
    return np.asarray(NON_SATURATING_RANGE[1] / max_magnitudes, np.float32)


def _expand_embedding(
    embedding: QuantizedTensor,
    factor_codes: NDArray[np.int8],
    multipliers: FloatArray,
    record: GraphBuilder,
) -> list[str]:
    """Return the `codes`, `token_scales` and `low_rank_codes` of `ShortlistEmbedding`."""
    scales = add_scales(record, embedding.scales)
    factor = record.add_cast(add_codes(record, factor_codes), np.float32)
    factor, column_factors = record.add_node("Transpose", factor), record.add_constant(multipliers)
    code_chunks, table_chunks = [], []
    for rows in _list_chunks(embedding):
        code_chunks.append(add_codes(record, embedding.codes[rows]))
        # Every partial sum is an integer that float32 holds, so their order does not matter.
        table = record.add_node("MatMul", record.add_cast(code_chunks[-1], np.float32), factor)
        row_scales = record.add_node("Slice", scales, [rows.start], [rows.stop])
        table = record.add_node("Mul", record.add_node("Mul", table, row_scales), column_factors)
        table = record.add_node("QuantizeLinear", table, 1.0, np.int8(0))
        table_chunks.append(record.add_node("Transpose", table))
    return [
        record.add_node("Concat", *code_chunks, axis=0),
        record.add_node("Reshape", scales, [-1]),
        record.add_node("Concat", *table_chunks, axis=1),
    ]
