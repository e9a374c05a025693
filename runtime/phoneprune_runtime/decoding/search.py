"""Token search: greedy search or temperature sampling for a batch, or beam search for a window."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from phoneprune_runtime.decoding.drafting import propose_tokens
from phoneprune_runtime.decoding.hypothesis import DecodingTask, Hypothesis
from phoneprune_runtime.inference.decoder_state import DecoderOutput, DecoderState


class _Candidate(NamedTuple):
    """A beam extended by one token. Candidates are ranked by their fields, in this order."""

    sum_logprob: float
    logprob: float
    beam_index: int
    token: int


def sample_tokens(
    decoder: DecoderState,
    task: DecodingTask,
    sot_sequences: list[list[int]],
    token_limits: list[int],
) -> list[Hypothesis]:
    """Return one hypothesis for each window. Temperature 0 is greedy search.

    `sot_sequences` and `token_limits` have one entry for each window.
    """
    hypotheses, output = _run_prefill(decoder, task, sot_sequences, token_limits)
    window_indices = list(range(len(hypotheses)))  # of each sequence in the decoder's batch
    rng = np.random.default_rng(round(1000 * task.temperature)) if task.temperature else None
    while True:
        for index, logprobs, attention in zip(
            window_indices, output.logprobs[:, -1], output.attention[:, -1], strict=True
        ):
            if rng is None:
                token = int(logprobs.argmax())
            else:  # the Gumbel-max trick
                token = int((logprobs + task.temperature * rng.gumbel(size=len(logprobs))).argmax())
            logprob = float(logprobs[token])
            hypotheses[index] = hypotheses[index].append_token(token, logprob, attention)
        unfinished = [
            batch_index
            for batch_index, index in enumerate(window_indices)
            if hypotheses[index].finish_reason is None
        ]
        if not unfinished:
            return hypotheses
        if len(unfinished) < len(window_indices):
            sources = _compact_batch(unfinished)
            decoder.reorder_cache(sources)
            window_indices = [window_indices[source] for source in sources]
        output = decoder.run_step([hypotheses[index].tokens[-1:] for index in window_indices])


def _compact_batch(batch_indices: list[int]) -> list[int]:
    """Reorder `batch_indices` so that the last ones fill the gaps, which minimizes copying."""
    remaining = batch_indices.copy()
    return [i if i in batch_indices else remaining.pop() for i in range(len(batch_indices))]


def run_speculative_search(
    decoder: DecoderState,
    task: DecodingTask,
    sot_sequence: list[int],
    token_limit: int,
    draft_tokens: Sequence[int],
) -> Hypothesis:
    """Return greedy search's hypothesis, verifying several of `draft_tokens` in each step.

    The log probabilities differ from those of single-token steps by rounding.
    """
    (hypothesis,), output = _run_prefill(decoder, task, [sot_sequence], [token_limit])
    proposed: list[int] = []
    while True:
        # The output has a position for the last accepted token, then one for each proposed token.
        for position in range(-len(proposed) - 1, 0):
            logprobs, attention = output.logprobs[0, position], output.attention[0, position]
            token = int(logprobs.argmax())
            hypothesis = hypothesis.append_token(token, float(logprobs[token]), attention)
            if hypothesis.finish_reason is not None:
                return hypothesis
            if not proposed or proposed[0] != token:
                break
            del proposed[0]
        decoder.discard_tokens(len(proposed))
        max_proposed_count = token_limit - len(hypothesis.tokens) - 1
        proposed = propose_tokens(draft_tokens, hypothesis.tokens)[:max_proposed_count]
        output = decoder.run_step([[token, *proposed]])


def run_beam_search(
    decoder: DecoderState,
    task: DecodingTask,
    sot_sequence: list[int],
    token_limit: int,
    beam_size: int,
) -> Hypothesis:
    """Search until `beam_size` hypotheses have finished, and return the best by `avg_logprob`."""
    beams, output = _run_prefill(decoder, task, [sot_sequence], [token_limit])
    finished: list[Hypothesis] = []
    while True:
        sources, next_beams = [], []
        for candidate in _rank_candidates(beams, output, beam_size):
            attention = output.attention[candidate.beam_index, -1]
            beam = beams[candidate.beam_index]
            beam = beam.append_token(candidate.token, candidate.logprob, attention)
            if beam.finish_reason is None:
                sources.append(candidate.beam_index)
                next_beams.append(beam)
            else:
                finished.append(beam)
            if len(next_beams) == beam_size:
                break
        if len(finished) >= beam_size or not next_beams:
            return max(finished, key=lambda beam: beam.avg_logprob)
        decoder.reorder_cache(sources)
        beams = next_beams
        output = decoder.run_step([beam.tokens[-1:] for beam in beams])


def _rank_candidates(
    beams: list[Hypothesis], output: DecoderOutput, beam_size: int
) -> list[_Candidate]:
    """Return the top `beam_size + 1` extensions of each beam, best first. Overwrites `output`."""
    candidates = []
    for beam_index, (beam, logprobs) in enumerate(zip(beams, output.logprobs[:, -1], strict=True)):
        prefix_logprob = sum(beam.step_logprobs)
        for _ in range(beam_size + 1):  # repeated argmax is several times faster than argpartition
            token = int(logprobs.argmax())
            logprob = float(logprobs[token])
            logprobs[token] = -np.inf
            candidates.append(_Candidate(prefix_logprob + logprob, logprob, beam_index, token))
    return sorted(candidates, reverse=True)


def _run_prefill(
    decoder: DecoderState,
    task: DecodingTask,
    sot_sequences: list[list[int]],
    token_limits: list[int],
) -> tuple[list[Hypothesis], DecoderOutput]:
    """Fill the KV cache with the prompt and SOT sequences, and return empty hypotheses."""
    tokens = [task.prompt_tokens + sot_sequence for sot_sequence in sot_sequences]
    output = decoder.run_step(tokens, skip=len(task.prompt_tokens))
    hypotheses = [
        Hypothesis(task, token_limit, sot_logprobs.copy(), frame_multiplicity)
        for token_limit, sot_logprobs, frame_multiplicity in zip(
            token_limits, output.logprobs[:, 0], decoder.frame_multiplicity, strict=True
        )
    ]
    return hypotheses, output
