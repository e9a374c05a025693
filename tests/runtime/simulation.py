"""Test doubles for the model: a simulated Whisper, a constrained decoder and a level-based VAD.

The simulated Whisper reads synthetic audio in which each letter is 0.1 s of a constant sample
value. That value encodes the letter, its language, and the logit margin of that language.
"""

from dataclasses import replace
from itertools import groupby
from typing import NamedTuple

import numpy as np

from phoneprune_runtime import Transcriber
from phoneprune_runtime.audio.constants import (
    SAMPLE_RATE,
    SAMPLES_PER_ENCODER_FRAME,
    WINDOW_SAMPLES,
)
from phoneprune_runtime.audio.vad import VAD_FRAME_SAMPLES
from phoneprune_runtime.decoding import recognition, runner
from phoneprune_runtime.decoding.coverage import Region
from phoneprune_runtime.inference.decoder_state import DecoderOutput, DecoderState
from tests.compatibility.outputs import FORMAT_1

LANGUAGES = ("en", "ko", "ja")
ENCODER_FRAME_COUNT = WINDOW_SAMPLES // SAMPLES_PER_ENCODER_FRAME
_FRAMES_PER_LETTER = 5
# A letter's code is its byte + _LANGUAGE_STRIDE * language index + _MARGIN_STRIDE * margin.
_LANGUAGE_STRIDE = 128
_MARGIN_STRIDE = 512
_CODES_PER_UNIT = 8000
_BASE_LEVEL = 0.02  # the sample value of code 0
_SILENCE_LEVEL = 0.01


class Speech(NamedTuple):
    text: str
    language: str = "en"
    margin: int = 8  # the logit of `language` above the other languages, in nats


class Emission(NamedTuple):
    """One step of the simulated decoder."""

    token: int
    frames: int | list[int]  # the encoder frames that it attends to


def detect_loud_frames(samples):
    """Substitute for the VAD: return 1 for each frame above the silence level, and else 0."""
    peaks = np.abs(samples).reshape(-1, VAD_FRAME_SAMPLES).max(axis=1)
    return (peaks > _SILENCE_LEVEL).astype(np.float32)


def cover_whole_window(window, hypothesis, vocabulary):
    """Substitute for `find_regions`: report that no speech was skipped."""
    return [Region(slice(0, window.frame_count), slice(0, len(hypothesis.tokens)), gap=None)]


def patch_vad(monkeypatch, vad):
    monkeypatch.setattr(recognition, "SileroVad", lambda session: vad)


def generate_bursts(*durations_seconds):
    """Return noise and silence alternately, for these durations."""
    rng = np.random.default_rng(0)
    parts = [np.empty(0)]
    for index, seconds in enumerate(durations_seconds):
        noise = rng.uniform(0.1, 0.9, int(seconds * SAMPLE_RATE))
        parts.append(noise if index % 2 == 0 else np.zeros_like(noise))
    return np.concatenate(parts).astype(np.float32)


def constrain_decoder(monkeypatch, allowed_tokens, end_token):
    """Make the real decoder choose among `allowed_tokens[i]` at step `i`, and then emit EOT.

    The allowed tokens keep the model's log probabilities, and the attention is the model's.
    """

    class ConstrainedDecoder(DecoderState):
        step_index = 0

        def run_step(self, tokens, skip=0):
            output = super().run_step(tokens, skip)
            if self.step_index == 0 and len(tokens[0]) == 1:  # the language detection step
                return output
            logprobs = output.logprobs.copy()
            logprobs[:, -1] = -np.inf
            if self.step_index < len(allowed_tokens):
                allowed = list(allowed_tokens[self.step_index])
                logprobs[:, -1, allowed] = output.logprobs[:, -1, allowed]
            else:
                logprobs[:, -1, end_token] = 0
            self.step_index += 1
            return DecoderOutput(logprobs, output.attention)

    monkeypatch.setattr(runner, "DecoderState", ConstrainedDecoder)


def synthesize_audio(*parts):
    """Concatenate `parts`, each of which is seconds of silence, an English text or a `Speech`."""
    chunks = []
    for part in parts:
        if isinstance(part, int | float):
            frame_count = round(part * SAMPLE_RATE / SAMPLES_PER_ENCODER_FRAME)
            chunks.append(np.zeros(frame_count * SAMPLES_PER_ENCODER_FRAME))
            continue
        speech = Speech(part) if isinstance(part, str) else part
        codes = np.array(list(f" {speech.text}".encode()))
        codes += _LANGUAGE_STRIDE * LANGUAGES.index(speech.language)
        codes += _MARGIN_STRIDE * speech.margin
        levels = _BASE_LEVEL + codes / _CODES_PER_UNIT
        chunks.append(np.repeat(levels, _FRAMES_PER_LETTER * SAMPLES_PER_ENCODER_FRAME))
    return np.concatenate(chunks).astype(np.float32)


def _read_codes(samples):
    """Return the code at each encoder frame, or -1 for silence."""
    centers = samples[SAMPLES_PER_ENCODER_FRAME // 2 :: SAMPLES_PER_ENCODER_FRAME]
    levels = np.pad(centers, (0, ENCODER_FRAME_COUNT))[:ENCODER_FRAME_COUNT]
    codes = np.rint((levels - _BASE_LEVEL) * _CODES_PER_UNIT)
    return np.where(levels > _SILENCE_LEVEL, codes, -1).astype(int)


def _read_sentences(codes):
    """Return each run of speech as a list with one `Emission` for each letter."""
    sentences = []
    for is_speech, run in groupby(range(len(codes)), lambda frame: codes[frame] >= 0):
        centers = list(run)[_FRAMES_PER_LETTER // 2 :: _FRAMES_PER_LETTER]
        if is_speech and centers:
            sentences.append([Emission(codes[i] % _LANGUAGE_STRIDE, i) for i in centers])
    return sentences


def _keep_all_sentences(sentences, has_prompt):
    return sentences


def make_simulated_transcriber(
    monkeypatch, inject_errors=_keep_all_sentences, token_logit=30, **manifest_changes
):
    """Return a transcriber that emits `inject_errors(sentences, has_prompt)` for each window.

    Each sentence is a list of `Emission`. The transcriber's `decoded_seconds` and
    `decoded_languages` record the duration and language of each window that it decodes.
    """
    transcriber = Transcriber(FORMAT_1 / "artifact")
    manifest_changes.setdefault("languages", list(LANGUAGES))
    transcriber.manifest = replace(
        transcriber.manifest, word_offset_seconds=0, max_tokens=448, **manifest_changes
    )
    transcriber.decoded_seconds, transcriber.decoded_languages = [], []
    special_tokens = transcriber.manifest.special_tokens
    vocabulary_size = transcriber.engine.vocabulary_size
    language_tokens = [special_tokens.languages[code] for code in LANGUAGES]

    class SimulatedDecoder:
        def __init__(self, engine, cross_cache):
            self.cross_cache = cross_cache
            self.emissions = None  # by sequence and step, from the prefill on
            self.emitted_count = 0
            window_count = len(cross_cache["key_bias"])
            self.frame_multiplicity = np.ones((window_count, ENCODER_FRAME_COUNT), int)

        def run_step(self, tokens, skip=0):
            shape = (len(tokens), len(tokens[0]) - skip)
            logits = np.zeros((*shape, vocabulary_size), np.float32)
            attention = np.zeros((*shape, ENCODER_FRAME_COUNT), np.float32)
            if tokens[0][0] == special_tokens.start:
                self.set_language_logits(logits[:, 0])
            if tokens[0] != [special_tokens.start]:  # not the language detection step
                if self.emissions is None:
                    self.emissions = [self.plan_emissions(i, row) for i, row in enumerate(tokens)]
                # The prefill emits only at its last position.
                for position in range(-shape[1] if self.emitted_count else -1, 0):
                    self.emit_tokens(logits[:, position], attention[:, position])
            logprobs = logits - np.logaddexp.reduce(logits, axis=2, keepdims=True)
            return DecoderOutput(logprobs, attention)

        def emit_tokens(self, logits, attention):
            for index, emissions in enumerate(self.emissions):
                token, frames = emissions.get(self.emitted_count, Emission(special_tokens.end, -1))
                logits[index, token] = token_logit
                # The perturbation decides which of several frames is the peak.
                attention[index, frames] = 1 + np.sin(token * np.array(frames)) / 9
            self.emitted_count += 1

        def set_language_logits(self, logits):
            masks = np.isfinite(self.cross_cache["key_bias"][:, 0, 0])
            window_codes = np.broadcast_to(self.cross_cache["codes"], masks.shape)
            for row, codes, mask in zip(logits, window_codes, masks, strict=True):
                visible_codes = codes[mask & (codes >= 0)]
                margins, remainders = np.divmod(visible_codes, _MARGIN_STRIDE)
                totals = np.bincount(remainders // _LANGUAGE_STRIDE, margins, len(LANGUAGES))
                row[language_tokens] = 20 + totals / max(len(visible_codes), 1)

        def plan_emissions(self, index, prefill_tokens):
            language = LANGUAGES[language_tokens.index(prefill_tokens[-3])]
            transcriber.decoded_languages.append(language)
            transcriber.decoded_seconds.append(self.cross_cache["seconds"][index])
            has_prompt = prefill_tokens[0] == special_tokens.previous
            sentences = inject_errors(_read_sentences(self.cross_cache["codes"][index]), has_prompt)
            return dict(enumerate(emission for sentence in sentences for emission in sentence))

        def discard_tokens(self, token_count):
            self.emitted_count -= token_count

        def reorder_cache(self, sources):
            self.emissions = [self.emissions[source] for source in sources]

    def encode(windows, full_window):
        return {
            "codes": np.array([_read_codes(samples) for samples in windows]),
            "seconds": np.array([len(samples) / SAMPLE_RATE for samples in windows]),
            "key_bias": np.zeros((len(windows), 1, 1, ENCODER_FRAME_COUNT), np.float32),
        }

    transcriber.engine.encode = encode
    monkeypatch.setattr(runner, "DecoderState", SimulatedDecoder)
    patch_vad(monkeypatch, detect_loud_frames)
    return transcriber
