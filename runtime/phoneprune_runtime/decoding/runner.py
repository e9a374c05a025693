"""Run the encoder and the decoder on windows, and measure the time of each stage."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import pairwise
from time import perf_counter

import numpy as np

from phoneprune_runtime.artifact.manifest import Manifest
from phoneprune_runtime.audio.constants import SAMPLE_RATE, SAMPLES_PER_ENCODER_FRAME
from phoneprune_runtime.audio.segmentation import Window
from phoneprune_runtime.audio.vad import VAD_FRAME_SAMPLES
from phoneprune_runtime.decoding.hypothesis import DecodingTask, Hypothesis
from phoneprune_runtime.decoding.options import DecodingOptions
from phoneprune_runtime.decoding.search import (
    run_beam_search,
    run_speculative_search,
    sample_tokens,
)
from phoneprune_runtime.decoding.utterance import Utterance
from phoneprune_runtime.inference.decoder_state import DecoderState
from phoneprune_runtime.inference.engine import (
    CrossAttentionCache,
    Engine,
    Floats,
    compute_frame_multiplicity,
    select_window,
)

# Scripts that Whisper tokenizes byte by byte reach about 40 tokens per second.
_MAX_TOKENS_PER_SECOND = 50
_TOKEN_LIMIT_MARGIN = 32
_STAGES = ("audio", "encoder", "decoder", "words")


@dataclass(frozen=True)
class ModelRunner:
    """The model with the options and timings of one recording or stream."""

    engine: Engine
    manifest: Manifest
    options: DecodingOptions
    timings: dict[str, float] = field(default_factory=lambda: dict.fromkeys(_STAGES, 0.0))
    # An earlier transcript of nearly the same audio, which speeds up greedy search of one window.
    draft_tokens: Sequence[int] = ()

    @property
    def uses_full_window(self) -> bool:
        """Whether the first pass runs without padding compression."""
        return self.options.full_window or self.manifest.padding_compression is None

    @contextmanager
    def measure_time(self, stage: str) -> Iterator[None]:
        """Add the seconds that the block takes to `timings[stage]`."""
        start = perf_counter()
        yield
        self.timings[stage] += perf_counter() - start

    def encode(self, windows: Sequence[Window], full_window: bool = False) -> CrossAttentionCache:
        with self.measure_time("encoder"):
            samples = [window.samples for window in windows]
            return self.engine.encode(samples, full_window or self.uses_full_window)

    def compute_sot_logprobs(
        self, cross_cache: CrossAttentionCache, boundaries: Sequence[int]
    ) -> Floats:
        """Return the log probabilities of the token after SOT, for each phrase of one window.

        `boundaries` are the phrases' edges in VAD frames. Each phrase attends only to its own
        encoder frames and to the padding, so the window needs no second encoder pass.
        """
        with self.measure_time("decoder"):
            (multiplicity,) = compute_frame_multiplicity(cross_cache)
            start_samples = (multiplicity.cumsum() - multiplicity) * SAMPLES_PER_ENCODER_FRAME
            vad_frames = start_samples / VAD_FRAME_SAMPLES  # at which each encoder output starts
            is_padding = vad_frames >= boundaries[-1]
            is_visible = np.array(
                [
                    ((start <= vad_frames) & (vad_frames < stop)) | is_padding
                    for start, stop in pairwise(boundaries)
                ]
            )
            masked_bias = np.where(
                is_visible[:, None, None], cross_cache["key_bias"], np.float32(-np.inf)
            )
            # The keys and values of the one window are broadcast over the phrases.
            decoder = DecoderState(self.engine, cross_cache | {"key_bias": masked_bias})
            tokens = [[self.manifest.special_tokens.start] for _ in masked_bias]
            return decoder.run_step(tokens).logprobs[:, 0]

    def decode_first_pass(
        self,
        utterances: Sequence[Utterance],
        cross_cache: CrossAttentionCache,
        prompt_tokens: list[int],
    ) -> list[Hypothesis]:
        """Decode at the first temperature. A repetition stops it if a full-window retry is left."""
        return self.decode(
            utterances,
            cross_cache,
            prompt_tokens,
            temperature=self.options.temperatures[0],
            stop_on_repetition=not self.uses_full_window,
        )

    def decode(
        self,
        utterances: Sequence[Utterance],
        cross_cache: CrossAttentionCache,
        prompt_tokens: list[int],
        *,
        temperature: float,
        stop_on_repetition: bool,
    ) -> list[Hypothesis]:
        """Return one hypothesis for each utterance. A batch's `cross_cache` may be overwritten."""
        special_tokens, beam_size = self.manifest.special_tokens, self.options.beam_size
        task = DecodingTask(special_tokens, prompt_tokens, temperature, stop_on_repetition)
        sot_sequences = [
            special_tokens.build_sot_sequence(utterance.language, self.options.translate)
            for utterance in utterances
        ]
        token_budget = self.manifest.max_tokens - len(prompt_tokens) - len(sot_sequences[0])
        token_limits = [
            min(token_budget, _estimate_max_tokens(utterance.window)) for utterance in utterances
        ]
        with self.measure_time("decoder"):
            if beam_size == 1 or temperature > 0:
                decoder = DecoderState(self.engine, cross_cache)
                if self.draft_tokens and temperature == 0 and len(utterances) == 1:
                    hypothesis = run_speculative_search(
                        decoder, task, sot_sequences[0], token_limits[0], self.draft_tokens
                    )
                    return [hypothesis]
                return sample_tokens(decoder, task, sot_sequences, token_limits)
            return [
                run_beam_search(
                    DecoderState(self.engine, select_window(cross_cache, index), beam_size),
                    task,
                    sot_sequences[index],
                    token_limits[index],
                    beam_size,
                )
                for index in range(len(utterances))
            ]


def _estimate_max_tokens(window: Window) -> int:
    return _TOKEN_LIMIT_MARGIN + len(window.samples) * _MAX_TOKENS_PER_SECOND // SAMPLE_RATE
