"""Token suppression: the tokens that must not follow a token get a logit bias of -inf."""

from dataclasses import dataclass

import numpy as np

from phoneprune_export.arrays import BoolArray
from phoneprune_export.checkpoint import Checkpoint
from phoneprune_export.dimensions import ENCODER_POSITION_COUNT
from phoneprune_export.graphs.builder import GraphBuilder
from phoneprune_export.graphs.layers import LayerBuilder

TIMESTAMP_TOKEN_COUNT = ENCODER_POSITION_COUNT + 1  # from <|0.00|> to <|30.00|>

# The suppression rules, by the preceding token: any other, <|notimestamps|>, <|startoftranscript|>.
_WITHIN_TEXT, _BEFORE_TEXT, AFTER_SOT = range(3)


@dataclass(frozen=True)
class Suppression:
    rules: str  # [sequences, tokens]: the index in `masks` at each position
    masks: BoolArray  # [rules, vocabulary]; True is suppressed

    def build_bias(self, graph: GraphBuilder, allowed_bias: str | float = 0.0) -> str:
        """Return [sequences, tokens, vocabulary]: -inf, or else the constant `allowed_bias`."""
        bias_by_rule = graph.add_node("Where", self.masks, -np.inf, allowed_bias)
        return graph.add_node("Gather", bias_by_rule, self.rules)


def build_suppression(layers: LayerBuilder, tokens: str, allow_timestamps: bool) -> Suppression:
    """Select the rule that applies after each of `tokens`."""
    graph, special_tokens = layers.graph, layers.checkpoint.special_tokens
    is_before_text = graph.add_node("Equal", tokens, special_tokens.no_timestamps)
    rules = graph.add_node("Where", is_before_text, _BEFORE_TEXT, _WITHIN_TEXT)
    is_sot = graph.add_node("Equal", tokens, special_tokens.start)
    rules = graph.add_node("Where", is_sot, AFTER_SOT, rules)
    return Suppression(rules, _compute_masks(layers.checkpoint, allow_timestamps))


def _compute_masks(checkpoint: Checkpoint, allow_timestamps: bool) -> BoolArray:
    """Return whether each token is suppressed, [rules, vocabulary]. `AFTER_SOT` allows all."""
    token_ids = np.arange(checkpoint.dimensions.vocabulary_size)
    masks = np.zeros((3, len(token_ids)), bool)
    text_rules = [_WITHIN_TEXT, _BEFORE_TEXT]
    masks[text_rules] = ~checkpoint.vocabulary.get_text_mask()
    masks[text_rules, checkpoint.special_tokens.end] = False
    first_timestamp = checkpoint.special_tokens.first_timestamp
    if allow_timestamps and first_timestamp is not None:
        masks[_WITHIN_TEXT, first_timestamp : first_timestamp + TIMESTAMP_TOKEN_COUNT] = False
    masks[text_rules] |= np.isin(token_ids, checkpoint.suppress_tokens)
    masks[_BEFORE_TEXT] |= np.isin(token_ids, checkpoint.begin_suppress_tokens)
    return masks
