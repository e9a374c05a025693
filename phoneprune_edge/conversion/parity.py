"""Parity checks: float graphs against torch, and quantized graphs against float graphs."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch

from phoneprune_edge.model.whisper import Whisper
from phoneprune_edge.results.export import Agreement
from phoneprune_edge.speech.clips import Clip, group_by_language, interleave_groups, read_clip
from phoneprune_export.transforms.padding_compression import PaddingCompression
from phoneprune_runtime import Transcriber
from phoneprune_runtime.audio.constants import SAMPLE_RATE, Samples
from phoneprune_runtime.audio.stationarity import is_stationary
from phoneprune_runtime.decoding.options import GREEDY_WITHOUT_VAD
from phoneprune_runtime.inference.decoder_state import DecoderState
from phoneprune_runtime.languages import UNDETERMINED

PROBE_CLIP_COUNT = 6
_MAX_PROBE_SAMPLES = 12 * SAMPLE_RATE  # a longer clip leaves little padding to test
_MAX_TEXT_TOKENS = 64  # bounds the logits in memory if the source model loops
_CACHED_STEP_COUNT = 8
_MIN_LOGIT = -1e4  # replaces the -inf of a suppressed token
# Of the most probable token's probability. A shortlist only approximates the logits of improbable
# tokens, whose individual errors would be three quarters of the divergence on whisper-base.
_MIN_RELATIVE_PROBABILITY = 0.01


@dataclass(frozen=True)
class ProbeClip:
    samples: Samples
    language: str | None  # None if the clip has no label


@dataclass(frozen=True)
class ReferenceOutput:
    """The float reference's greedy hypothesis and logits for one clip, on the full window."""

    samples: Samples
    language: str
    tokens: list[int]  # including the SOT sequence
    sot_length: int
    logits: torch.Tensor  # from the last token of the SOT sequence on
    has_loop: bool


def read_probe_clips(clips: Sequence[Clip], languages: list[str]) -> list[ProbeClip]:
    """Return the start of a few `clips`, round-robin over their languages.

    A clip in a language outside `languages` is decoded as the first of them. Empty clips are
    skipped, and so are unlabelled ones without speech, so the result may be empty.
    """
    probes = []
    for clip in interleave_groups(group_by_language(clips).values()):
        samples = read_clip(clip)[:_MAX_PROBE_SAMPLES]
        if clip.language == UNDETERMINED:
            if len(samples) and not is_stationary(samples):
                probes.append(ProbeClip(samples, language=None))
        elif len(samples):
            language = clip.language if clip.language in languages else languages[0]
            probes.append(ProbeClip(samples, language))
        if len(probes) == PROBE_CLIP_COUNT:
            break
    return probes


def compute_reference_output(reference: Transcriber, probe: ProbeClip) -> ReferenceOutput:
    transcript = reference.transcribe(
        probe.samples, probe.language, full_window=True, **GREEDY_WITHOUT_VAD
    )
    language = probe.language or transcript.language or reference.manifest.languages[0]
    sot_sequence = reference.manifest.special_tokens.build_sot_sequence(language)
    tokens = (sot_sequence + transcript.tokens[:_MAX_TEXT_TOKENS])[: reference.manifest.max_tokens]
    logits = _compute_logits(reference, probe.samples, tokens, full_window=True)
    return ReferenceOutput(
        samples=probe.samples,
        language=language,
        tokens=tokens,
        sot_length=len(sot_sequence),
        logits=logits[len(sot_sequence) - 1 :],
        has_loop=transcript.retries > 0 or transcript.looped,
    )


@torch.no_grad()
def measure_logit_error(
    float_graphs: Transcriber,
    model: Whisper,
    padding_compression: PaddingCompression,
    reference: ReferenceOutput,
) -> float:
    """Return the largest difference from torch's logits, as a fraction of their range.

    Both the full window and `padding_compression` are tested.
    """
    errors = []
    for full_window in (True, False):
        actual = _compute_logits(float_graphs, reference.samples, reference.tokens, full_window)
        expected = model.compute_logits(
            reference.samples, reference.tokens, None if full_window else padding_compression
        )
        is_suppressed = actual.isneginf()
        normalized = expected.masked_fill(is_suppressed, -torch.inf).log_softmax(-1)
        max_difference = (actual - normalized)[~is_suppressed].abs().max()
        errors.append(float(max_difference / (expected.max() - expected.min())))
    return float(np.max(errors))  # unlike max(), this propagates NaN


def measure_agreement(
    graphs: Transcriber, references: Sequence[ReferenceOutput], full_window: bool = False
) -> Agreement:
    divergences, argmax_matches, new_loop_count = [], [], 0
    for reference in references:
        logits = _compute_logits(graphs, reference.samples, reference.tokens, full_window)
        actual = logits[reference.sot_length - 1 :].clamp(min=_MIN_LOGIT).log_softmax(-1)
        expected = reference.logits.clamp(min=_MIN_LOGIT).log_softmax(-1)
        divergences.append(compute_pooled_divergence(expected, actual))
        argmax_matches.append(actual.argmax(-1) == expected.argmax(-1))
        transcript = graphs.transcribe(
            reference.samples, reference.language, full_window=full_window, **GREEDY_WITHOUT_VAD
        )
        if transcript.retries and not reference.has_loop:
            new_loop_count += 1
    return Agreement(
        divergence=float(torch.cat(divergences).mean()),
        same_tokens=float(torch.cat(argmax_matches).float().mean()),
        new_loops=new_loop_count,
    )


def compute_pooled_divergence(expected: torch.Tensor, actual: torch.Tensor) -> torch.Tensor:
    """Return KL(`expected` || `actual`) for each row of these finite log probabilities.

    The tokens that are improbable under `expected` count as one outcome. So the result includes an
    error in their total probability, but not in how they share it.
    """
    is_pooled = expected < expected.amax(-1, keepdim=True) + math.log(_MIN_RELATIVE_PROBABILITY)

    def pool_tokens(logprobs: torch.Tensor) -> torch.Tensor:
        total = logprobs.masked_fill(~is_pooled, _MIN_LOGIT).logsumexp(-1, keepdim=True)
        return torch.cat([logprobs.masked_fill(is_pooled, _MIN_LOGIT), total], -1)

    expected, actual = pool_tokens(expected), pool_tokens(actual)
    return (expected.exp() * (expected - actual)).sum(-1)


def _compute_logits(
    graphs: Transcriber, samples: Samples, tokens: list[int], full_window: bool
) -> torch.Tensor:
    """Prefill most of `tokens` and feed the rest one by one, so that the KV cache is tested too."""
    decoder = DecoderState(graphs.engine, graphs.engine.encode([samples], full_window))
    prefill_length = max(len(tokens) - _CACHED_STEP_COUNT, 1)
    steps = [tokens[:prefill_length], *([token] for token in tokens[prefill_length:])]
    return torch.cat([torch.tensor(decoder.run_step([step])[0][0]) for step in steps])
