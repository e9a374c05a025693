"""A decoded token sequence with its log probabilities and cross-attention."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from phoneprune_runtime.artifact.vocabulary import SpecialTokens
from phoneprune_runtime.decoding.repetition import find_repetition_period
from phoneprune_runtime.inference.engine import Floats, expand_attention

# The decoder predicted EOT, reached the token limit, or entered a repetition loop.
FinishReason = Literal["eot", "length", "repetition"]

LOGPROB_THRESHOLD = -1.0  # Whisper's default, for `avg_logprob`


@dataclass(frozen=True)
class DecodingTask:
    """The settings of one decoding pass, which are common to all of its sequences."""

    special_tokens: SpecialTokens
    prompt_tokens: list[int]  # precede the SOT sequence; empty if there is no prompt
    temperature: float
    # If false, only the token limit stops a repetition, since speakers do repeat words.
    stop_on_repetition: bool


@dataclass(frozen=True, eq=False)
class Hypothesis:
    """The tokens decoded for one window. `tokens` omits EOT, but the per-step fields include it."""

    task: DecodingTask
    max_tokens: int
    sot_logprobs: Floats  # the distribution after SOT, with the languages and <|nospeech|>
    frame_multiplicity: NDArray[np.int16]  # see `compute_frame_multiplicity`
    tokens: tuple[int, ...] = ()
    step_logprobs: tuple[float, ...] = ()
    step_attention: tuple[Floats, ...] = ()  # over the encoder's outputs
    finish_reason: FinishReason | None = None  # None while it is being decoded
    first_encoder_frame: int = 0  # the frame at which `attention` starts

    @property
    def avg_logprob(self) -> float:
        return sum(self.step_logprobs) / len(self.step_logprobs)

    @property
    def no_speech_prob(self) -> float:
        """The probability of <|nospeech|> after SOT, or 0 if the vocabulary lacks that token."""
        token = self.task.special_tokens.no_speech
        return 0 if token is None else float(np.exp(self.sot_logprobs[token]))

    @property
    def is_truncated(self) -> bool:
        """Whether decoding stopped before EOT, which indicates a repetition loop."""
        return self.finish_reason in ("length", "repetition")

    @property
    def is_low_confidence(self) -> bool:
        return self.avg_logprob < LOGPROB_THRESHOLD or self.is_truncated

    @cached_property
    def attention(self) -> Floats:
        """The alignment heads' cross-attention, as [steps, 20 ms encoder frames]."""
        attention = expand_attention(np.array(self.step_attention), self.frame_multiplicity)
        return attention[:, self.first_encoder_frame :]

    def select(self, tokens: slice, first_encoder_frame: int = 0) -> "Hypothesis":
        """Return only `tokens`, for the part of the window from `first_encoder_frame` on."""
        steps = slice(tokens.start, tokens.stop + 1)  # the next step substitutes for EOT
        return replace(
            self,
            tokens=self.tokens[tokens],
            step_logprobs=self.step_logprobs[steps],
            step_attention=self.step_attention[steps],
            first_encoder_frame=first_encoder_frame,
        )

    def append_token(self, token: int, logprob: float, attention: Floats) -> "Hypothesis":
        """Return a copy that is one step longer, with `finish_reason` set if it is finished."""
        tokens = (*self.tokens, token)
        finish_reason = self.finish_reason
        if token == self.task.special_tokens.end:
            tokens, finish_reason = self.tokens, "eot"
        elif len(tokens) >= self.max_tokens:
            finish_reason = "length"
        elif self.task.stop_on_repetition and find_repetition_period(tokens):
            finish_reason = "repetition"
        return replace(
            self,
            tokens=tokens,
            step_logprobs=(*self.step_logprobs, logprob),
            step_attention=(*self.step_attention, attention.copy()),
            finish_reason=finish_reason,
        )
