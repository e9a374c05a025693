"""Build transcripts from token pieces, without a model."""

import numpy as np

from phoneprune_runtime import Transcript
from phoneprune_runtime.artifact.vocabulary import SpecialTokens, Vocabulary
from phoneprune_runtime.audio.constants import (
    SAMPLE_RATE,
    SAMPLES_PER_ENCODER_FRAME,
    WINDOW_SAMPLES,
)
from phoneprune_runtime.audio.segmentation import Window
from phoneprune_runtime.audio.vad import VAD_FRAME_SAMPLES
from phoneprune_runtime.decoding.hypothesis import DecodingTask, Hypothesis
from phoneprune_runtime.decoding.segments import make_segments
from phoneprune_runtime.decoding.utterance import Utterance

_SPECIAL_TOKENS = SpecialTokens(
    start=-1,
    end=-2,
    no_timestamps=-3,
    transcribe=None,
    translate=None,
    no_speech=None,
    previous=None,
    first_timestamp=None,
    languages={},
)


def make_transcript(pieces, language="en", duration_seconds=4, start_seconds=0, attention=None):
    """Return the transcript of one window, with a token for each piece or each byte of a string.

    By default the tokens attend to equal, consecutive parts of the window.
    """
    if isinstance(pieces, str):
        pieces = [bytes([byte]) for byte in pieces.encode()]
    token_count = len(pieces)
    samples = np.sin(np.arange(duration_seconds * SAMPLE_RATE, dtype=np.float32))
    if attention is None:
        frame_starts = np.arange(0, WINDOW_SAMPLES, SAMPLES_PER_ENCODER_FRAME)
        token_at_frame = frame_starts * token_count // len(samples)
        attention = token_at_frame == np.arange(token_count + 1)[:, None]
    hypothesis = Hypothesis(
        task=DecodingTask(_SPECIAL_TOKENS, [], temperature=0, stop_on_repetition=False),
        max_tokens=99,
        sot_logprobs=np.empty(0),
        frame_multiplicity=np.ones(attention.shape[1], int),
        tokens=tuple(range(token_count)),
        step_logprobs=(-0.1,) * (token_count + 1),
        step_attention=tuple(attention),
        finish_reason="eot",
    )
    speech_probs = np.ones(len(samples) // VAD_FRAME_SAMPLES + 1)
    segments = make_segments(
        Utterance(Window(start_seconds * SAMPLE_RATE, samples, speech_probs), language),
        hypothesis,
        Vocabulary.from_pieces(pieces),
        text_language=language,
        word_offset_seconds=0.04,
    )
    end_seconds = start_seconds + duration_seconds
    return Transcript(segments, language, end_seconds, retries=0, looped=False, timings={})
