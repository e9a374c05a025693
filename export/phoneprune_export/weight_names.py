"""The naming scheme of a checkpoint's weights.

    layer    decoder.layers.0
    block    decoder.layers.0.cross         attention, cross or feed (the feed-forward network)
    matrix   decoder.layers.0.cross.query   query, key, value or up (input projections), and out
    weight   decoder.layers.0.cross.query.weight, or .bias

Each block also has a layer normalization, `norm`. Pruned checkpoints store these names.
"""

EMBEDDING = "embedding"
PROJECTION = "projection"  # the output projection; absent if it is tied to the embedding
MEL_FILTERS = "mel_filters"
ENCODER_POSITIONS = "encoder.positions"
DECODER_POSITIONS = "decoder.positions"
# Only in `Checkpoint.quantized_tensors`: the quantization error of the frequent tokens'
# embeddings, itself quantized.
EMBEDDING_RESIDUAL = "embedding residual"
# Optional, each [rank, width]. The logits of a hidden state are approximately
# (embedding @ token factor.T) @ (state factor @ state).
SHORTLIST_TOKEN_FACTOR = "shortlist.token_factor"
SHORTLIST_STATE_FACTOR = "shortlist.state_factor"
SHORTLIST_TAIL_BIAS = "shortlist.tail_bias"  # [1], added to every approximate logit


def list_input_projections(block: str) -> list[str]:
    """Return the matrices that read the input of `block`. The last produces what `out` reads."""
    suffixes = ["up"] if is_feed_forward(block) else ["query", "key", "value"]
    return [f"{block}.{suffix}" for suffix in suffixes]


def list_block_matrices(block: str) -> list[str]:
    """Return the input projections of `block`, then its output projection."""
    return [*list_input_projections(block), f"{block}.out"]


def get_basis_name(matrix: str) -> str:
    """Return the name of the quantized tensor [rank, inputs] that precedes a low-rank `matrix`."""
    return f"{matrix}.basis"


def get_block_name(matrix: str) -> str:
    return matrix.rpartition(".")[0]


def get_layer_index(name: str) -> int:
    """Return the index, within the encoder or decoder, of the layer that contains `name`."""
    return int(name.split(".")[2])


def is_in_encoder(name: str) -> bool:
    return name.startswith("encoder")


def is_feed_forward(block: str) -> bool:
    return block.endswith("feed")


def is_cross_attention(block: str) -> bool:
    return block.endswith("cross")


def is_decoder_self_attention(block: str) -> bool:
    return block.startswith("decoder") and block.endswith("attention")


def is_output_projection(matrix: str) -> bool:
    return matrix.endswith(".out")


def is_linear_parameter(name: str) -> bool:
    """Return whether `name` is the weight or bias of a matrix in a block."""
    return ".layers." in name and ".norm." not in name


def runs_on_encoder_frames(matrix: str) -> bool:
    """Return whether `matrix` is applied to each encoder frame, as opposed to each token."""
    return is_in_encoder(matrix) or matrix.endswith(("cross.key", "cross.value"))
