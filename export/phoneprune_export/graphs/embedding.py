"""The token embedding and the output projection, which share their storage if they are tied."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np

from phoneprune_export.graphs.layers import GroupWiseInitializers, LayerBuilder
from phoneprune_export.graphs.shortlist import add_shortlist_embedding
from phoneprune_export.graphs.suppression import Suppression
from phoneprune_export.quantization import (
    QuantizedTensor,
    build_unpacking_table,
    quantize_group_wise,
    quantize_per_channel,
)
from phoneprune_export.weight_names import EMBEDDING, EMBEDDING_RESIDUAL, PROJECTION
from phoneprune_runtime.artifact.manifest import TOKEN_CODES_INPUT

LogitProjection = Callable[[str], str]  # adds the nodes from final hidden states to logits

# Only the top logits are corrected with the residual: reading all of it takes 10% of a step.
_RESCORED_TOKEN_COUNT = 16
_NO_BIAS = np.zeros(0, np.float32)


def build_token_embedding(
    layers: LayerBuilder, tokens: str
) -> tuple[str, Callable[[str, Suppression], str]]:
    """Return the embeddings of `tokens`, and a function from hidden states to suppressed logits."""
    graph, tensor = layers.graph, layers.checkpoint.quantized_tensors.get(EMBEDDING)
    with graph.track_size("embedding"):
        if layers.precision != "float" and tensor and tensor.is_variable_rate:
            embedding = add_shortlist_embedding(layers)
            return embedding.look_up(tokens), embedding.project_to_logits
        embeddings, project = _build_fixed_rate_embedding(layers, tokens)

    def project_and_suppress(hidden: str, suppression: Suppression) -> str:
        return graph.add_node("Add", project(hidden), suppression.build_bias(graph))

    return embeddings, project_and_suppress


def _build_fixed_rate_embedding(layers: LayerBuilder, tokens: str) -> tuple[str, LogitProjection]:
    if layers.precision == "float":
        return _build_float_embedding(layers, tokens)
    if layers.precision == "per_channel":
        return _build_per_channel_embedding(layers, tokens)
    embeddings, project = _build_group_wise_embedding(layers, tokens)
    if residual := layers.checkpoint.quantized_tensors.get(EMBEDDING_RESIDUAL):
        return _add_residual(layers, tokens, residual, embeddings, project)
    return embeddings, project


def _build_float_embedding(layers: LayerBuilder, tokens: str) -> tuple[str, LogitProjection]:
    graph, weights = layers.graph, layers.checkpoint.weights
    table = projection = graph.add_constant(weights[EMBEDDING])
    if not layers.dimensions.has_tied_embedding:
        projection = graph.add_constant(weights[PROJECTION])
    transposed = graph.add_node("Transpose", projection)
    embeddings = graph.add_node("Gather", table, tokens)
    return embeddings, partial(layers.apply_matmul, matrix=transposed, scales=None)


def _build_per_channel_embedding(layers: LayerBuilder, tokens: str) -> tuple[str, LogitProjection]:
    graph = layers.graph

    def add_initializers(name: str) -> tuple[str, str]:
        tensor = quantize_per_channel(layers.checkpoint.weights[name], _NO_BIAS)
        return graph.add_external_constant(tensor.codes.T), graph.add_constant(tensor.scales[:, 0])

    codes, scales = add_initializers(EMBEDDING)
    projection_codes, projection_scales = codes, scales
    if not layers.dimensions.has_tied_embedding:
        projection_codes, projection_scales = add_initializers(PROJECTION)
    columns = graph.add_cast(graph.add_node("Gather", codes, tokens, axis=1), np.float32)
    columns = graph.add_node("Mul", columns, graph.add_node("Gather", scales, tokens))
    embeddings = graph.add_node("Transpose", columns, perm=[1, 2, 0])
    project = partial(layers.apply_matmul, matrix=projection_codes, scales=projection_scales)
    return embeddings, project


def _build_group_wise_embedding(layers: LayerBuilder, tokens: str) -> tuple[str, LogitProjection]:
    graph, checkpoint = layers.graph, layers.checkpoint

    def add_initializers(name: str) -> GroupWiseInitializers:
        tensor = checkpoint.quantized_tensors.get(name)
        if tensor is None:
            tensor = quantize_group_wise(checkpoint.weights[name], _NO_BIAS)
        return layers.add_group_wise_initializers(tensor)

    table = add_initializers(EMBEDDING)
    projection = table if layers.dimensions.has_tied_embedding else add_initializers(PROJECTION)
    if graph.is_self_contained:
        codes = graph.add_node("Gather", table.codes, tokens)
    else:  # the host reads the tokens' codes from the weights file
        graph.record_offset(table.codes, TOKEN_CODES_INPUT)
        group_count = table.tensor.scales.shape[1]
        group_bytes = table.tensor.group_size * table.tensor.bits // 8
        shape = ["sequences", "tokens", group_count, group_bytes]
        codes = graph.add_input(TOKEN_CODES_INPUT, np.uint8, shape)
    embeddings = _dequantize_embeddings(layers, table, codes, tokens)
    return embeddings, partial(layers.apply_group_wise_matmul, matrix=projection)


def _add_residual(
    layers: LayerBuilder,
    tokens: str,
    residual: QuantizedTensor,
    embeddings: str,
    project: LogitProjection,
) -> tuple[str, LogitProjection]:
    """Correct `embeddings`, and the top logits of `project`, with the embedding's `residual`."""
    graph = layers.graph
    # The table holds only the nonzero residuals, after a zero vector for all other tokens.
    has_residual = residual.codes.any(axis=1)
    token_ids = np.append(0, np.flatnonzero(has_residual))
    compact = replace(residual, codes=residual.codes[token_ids], scales=residual.scales[token_ids])
    compact.codes[0] = 0
    table = layers.add_group_wise_initializers(compact)
    index_by_token = graph.add_constant((has_residual.cumsum() * has_residual).astype(np.int16))
    rescored_count = min(_RESCORED_TOKEN_COUNT, layers.dimensions.vocabulary_size)

    def gather_residuals(tokens: str) -> str:
        indices = graph.add_cast(graph.add_node("Gather", index_by_token, tokens), np.int32)
        codes = graph.add_node("Gather", table.codes, indices)
        return _dequantize_embeddings(layers, table, codes, indices)

    def project_and_rescore(hidden: str) -> str:
        logits = project(hidden)
        _, top_tokens = graph.add_multi_output_node("TopK", 2, logits, [rescored_count], sorted=0)
        columns = graph.add_node("Reshape", hidden, [-1, layers.dimensions.model_width, 1])
        residuals = gather_residuals(graph.add_node("Reshape", top_tokens, [-1, rescored_count]))
        corrections = graph.add_node("MatMul", residuals, columns)
        corrections = graph.add_node("Reshape", corrections, graph.add_node("Shape", top_tokens))
        return graph.add_node(
            "ScatterElements", logits, top_tokens, corrections, axis=2, reduction="add"
        )

    return graph.add_node("Add", embeddings, gather_residuals(tokens)), project_and_rescore


def _dequantize_embeddings(
    layers: LayerBuilder, table: GroupWiseInitializers, packed_codes: str, indices: str
) -> str:
    """Return [sequences, tokens, width] from the `packed_codes` of `table` at `indices`."""
    graph, tensor, width = layers.graph, table.tensor, layers.dimensions.model_width
    byte_values = graph.add_cast(packed_codes, np.int32)
    codes = graph.add_node("Gather", build_unpacking_table(tensor.bits), byte_values)
    scales = graph.add_node("Gather", graph.add_alias(table.scales), indices)
    scales = graph.add_cast(graph.add_node("Unsqueeze", scales, [3, 4]), np.float32)
    padded_width = tensor.scales.shape[1] * tensor.group_size
    embeddings = graph.add_node("Mul", codes, scales)
    embeddings = graph.add_node("Reshape", embeddings, [0, 0, padded_width])
    if padded_width == width:
        return embeddings
    return graph.add_node("Slice", embeddings, [0], [width], [2])
