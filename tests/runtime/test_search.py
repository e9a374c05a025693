"""Greedy and beam search: on the real graphs against teacher forcing, and in constructed cases."""

from string import ascii_lowercase

import numpy as np
import pytest

from phoneprune_edge.model.probing import profile_padding
from phoneprune_edge.model.whisper import Whisper
from phoneprune_export.targets.native import write_float_artifact
from phoneprune_export.transforms.padding_compression import (
    PaddingCompressionConfig,
    fit_padding_compression,
)
from phoneprune_runtime import Transcriber
from phoneprune_runtime.audio.constants import SAMPLE_RATE
from phoneprune_runtime.decoding import runner
from phoneprune_runtime.decoding.hypothesis import DecodingTask
from phoneprune_runtime.decoding.search import (
    run_beam_search,
    run_speculative_search,
    sample_tokens,
)
from phoneprune_runtime.inference.decoder_state import DecoderOutput, DecoderState
from phoneprune_runtime.inference.engine import expand_attention
from tests.runtime.simulation import ENCODER_FRAME_COUNT, constrain_decoder


@pytest.fixture(scope="module")
def transcriber(checkpoint, samples, tmp_path_factory):
    """The tiny model in float32, with padding compression."""
    sot_sequence = checkpoint.special_tokens.build_sot_sequence("en")
    padding_profile = profile_padding(Whisper(checkpoint), [samples] * 2, sot_sequence)
    directory = tmp_path_factory.mktemp("float")
    write_float_artifact(
        checkpoint,
        directory,
        fit_padding_compression(padding_profile, PaddingCompressionConfig(16, 64)),
    )
    return Transcriber(directory, threads=1)


@pytest.fixture(scope="module")
def engine(transcriber):
    return transcriber.engine


@pytest.fixture(scope="module")
def task(transcriber):
    special_tokens = transcriber.manifest.special_tokens
    prompt_tokens = [special_tokens.previous, *b"AB"]
    return DecodingTask(special_tokens, prompt_tokens, temperature=0, stop_on_repetition=False)


def run_teacher_forcing(engine, samples, prefix, tokens):
    """Return the log probability and attention of each of `tokens`, from one prefill."""
    decoder = DecoderState(engine, engine.encode([samples], full_window=False))
    output = decoder.run_step([[*prefix, *tokens[:-1]]], skip=len(prefix) - 1)
    logprobs = output.logprobs[0, np.arange(len(tokens)), tokens]
    return logprobs, expand_attention(output.attention[0], decoder.frame_multiplicity[0])


def assert_matches_teacher_forcing(hypothesis, engine, samples, sot_sequence):
    prefix = hypothesis.task.prompt_tokens + sot_sequence
    logprobs, attention = run_teacher_forcing(engine, samples, prefix, hypothesis.tokens)
    np.testing.assert_allclose(hypothesis.step_logprobs[: len(logprobs)], logprobs, atol=1e-4)
    np.testing.assert_allclose(hypothesis.attention[: len(logprobs)], attention, atol=1e-5)


def test_windows_of_a_batch_are_decoded_independently(engine, task, samples):
    languages = ["en", "ko", "ja", "en"]
    sot_sequences = [task.special_tokens.build_sot_sequence(code) for code in languages]
    windows = [samples[:9000], samples, samples[30000:], samples[:40000]]
    token_limits = [3, 12, 6, 9]
    decoder = DecoderState(engine, engine.encode(windows, full_window=False))
    hypotheses = sample_tokens(decoder, task, sot_sequences, token_limits)
    assert [len(hypothesis.tokens) for hypothesis in hypotheses] == token_limits
    assert {hypothesis.finish_reason for hypothesis in hypotheses} == {"length"}
    for hypothesis, window, sot_sequence in zip(hypotheses, windows, sot_sequences, strict=True):
        assert_matches_teacher_forcing(hypothesis, engine, window, sot_sequence)


def test_each_beam_keeps_its_own_kv_cache(engine, task, samples):
    cross_cache = engine.encode([samples], full_window=False)
    sot_sequence = task.special_tokens.build_sot_sequence("en")

    def search(beam_size):
        decoder = DecoderState(engine, cross_cache, beam_size)
        return run_beam_search(decoder, task, sot_sequence, token_limit=20, beam_size=beam_size)

    best = search(beam_size=8)
    assert_matches_teacher_forcing(best, engine, samples, sot_sequence)
    (greedy,) = sample_tokens(DecoderState(engine, cross_cache), task, [sot_sequence], [20])
    assert best.avg_logprob >= greedy.avg_logprob - 1e-5
    assert search(beam_size=1).tokens == greedy.tokens


@pytest.mark.parametrize("seed", range(8))
def test_speculative_search_matches_greedy_search_for_any_draft(engine, task, samples, seed):
    cross_cache = engine.encode([samples[5000 * seed :]], full_window=False)
    sot_sequence = task.special_tokens.build_sot_sequence("en")
    token_limit = 33  # fills the KV cache
    (expected,) = sample_tokens(
        DecoderState(engine, cross_cache), task, [sot_sequence], [token_limit]
    )
    rng, draft_tokens = np.random.default_rng(seed), list(expected.tokens * 2)
    for index in rng.integers(token_limit, size=seed):
        draft_tokens[index : index + rng.integers(2)] = rng.integers(256, size=rng.integers(2))
    actual = run_speculative_search(
        DecoderState(engine, cross_cache), task, sot_sequence, token_limit, draft_tokens
    )
    assert (actual.tokens, actual.finish_reason) == (expected.tokens, expected.finish_reason)
    np.testing.assert_allclose(actual.step_logprobs, expected.step_logprobs, atol=1e-4)
    np.testing.assert_allclose(actual.attention, expected.attention, atol=1e-5)


def transcribe_letters(transcriber, monkeypatch, samples, beam_size):
    """Return the one segment of the real decoder, when it must emit 12 lower-case letters."""
    allowed_tokens = [ascii_lowercase.encode()] * 12
    constrain_decoder(monkeypatch, allowed_tokens, transcriber.manifest.special_tokens.end)
    (segment,) = transcriber.transcribe(samples, "en", vad=False, beam_size=beam_size).segments
    assert len(segment.tokens) == 12
    return segment


@pytest.mark.parametrize("beam_size", [2, 5, 16])
def test_beam_transcript_is_at_least_as_probable_as_greedy(
    transcriber, monkeypatch, samples, beam_size
):
    greedy = transcribe_letters(transcriber, monkeypatch, samples, beam_size=1)
    beam = transcribe_letters(transcriber, monkeypatch, samples, beam_size)
    assert sum(beam.token_logprobs) >= sum(greedy.token_logprobs) - 1e-3


def test_beam_transcript_logprobs_match_teacher_forcing(transcriber, monkeypatch, samples):
    """They differ if a beam continues from the KV cache of another."""
    segment = transcribe_letters(transcriber, monkeypatch, samples, beam_size=16)
    sot_sequence = transcriber.manifest.special_tokens.build_sot_sequence("en")
    expected, _ = run_teacher_forcing(transcriber.engine, samples, sot_sequence, segment.tokens)
    np.testing.assert_allclose(segment.token_logprobs, expected, atol=2e-4)


def patch_prefix_decoder(monkeypatch, end_token, distributions):
    """Replace the decoder with one whose next letter after `prefix` has `distributions[prefix]`.

    Any other prefix is followed by EOT. The prefixes are its KV cache, so they need reordering.
    """

    class PrefixDecoder:
        def __init__(self, engine, cross_cache, beam_size=1):
            self.vocabulary_size = engine.vocabulary_size
            self.frame_multiplicity = np.ones((1, ENCODER_FRAME_COUNT), int)
            self.prefixes = None

        def run_step(self, tokens, skip=0):
            if self.prefixes is None:  # the prefill
                self.prefixes = [""]
            else:
                steps = zip(self.prefixes, tokens, strict=True)
                self.prefixes = [prefix + chr(token) for prefix, (token,) in steps]
            logprobs = np.full((len(tokens), 1, self.vocabulary_size), -30, np.float32)
            for row, prefix in zip(logprobs[:, 0], self.prefixes, strict=True):
                if prefix not in distributions:
                    row[end_token] = 0
                for letter, probability in distributions.get(prefix, {}).items():
                    row[ord(letter)] = np.log(probability)
            attention = np.ones((len(tokens), 1, ENCODER_FRAME_COUNT), np.float32)
            return DecoderOutput(logprobs, attention)

        def reorder_cache(self, sources):
            self.prefixes = [self.prefixes[source] for source in sources]

    monkeypatch.setattr(runner, "DecoderState", PrefixDecoder)


@pytest.mark.parametrize(
    ("distributions", "greedy_text", "beam_text"),
    [
        # "a" is more probable than "b", but is followed by a flat distribution instead of EOT.
        ({"": {"a": 0.6, "b": 0.4}, "a": dict.fromkeys("cdefghijk", 1 / 9)}, "ac", "b"),
        # The best beam moves from index 1 to index 0, and its third letter depends on its first.
        (
            {
                "": {"a": 0.6, "b": 0.4},
                "a": {"c": 0.4, "d": 0.3, "e": 0.3},
                "b": {"c": 1},
                "ac": {"x": 1},
                "bc": {"y": 1},
            },
            "acx",
            "bcy",
        ),
    ],
)
@pytest.mark.parametrize("beam_size", [2, 3])
def test_beam_search_beats_greedy(
    transcriber, monkeypatch, distributions, greedy_text, beam_text, beam_size
):
    patch_prefix_decoder(monkeypatch, transcriber.manifest.special_tokens.end, distributions)
    samples = np.full(SAMPLE_RATE, 0.1, np.float32)
    greedy = transcriber.transcribe(samples, "en", vad=False)
    beam = transcriber.transcribe(samples, "en", vad=False, beam_size=beam_size)
    assert (greedy.text, beam.text) == (greedy_text, beam_text)
    assert beam.segments[0].confidence > greedy.segments[0].confidence
