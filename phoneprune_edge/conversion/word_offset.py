"""Calibrate word timestamps: how long before a word starts the cross-attention moves to it.

The offset is 40 ms for whisper-base, and -80 ms for whisper-tiny.
"""

import json

import numpy as np

from phoneprune_edge.speech.bundled_data import WORD_STARTS_PATH, read_sample_clips
from phoneprune_edge.speech.clips import Clip, read_clip
from phoneprune_runtime import Transcriber
from phoneprune_runtime.audio.constants import SAMPLE_RATE, SAMPLES_PER_ENCODER_FRAME
from phoneprune_runtime.decoding.word_timestamps import compute_token_boundaries
from phoneprune_runtime.inference.decoder_state import DecoderState
from phoneprune_runtime.inference.engine import expand_attention

# Median absolute deviation above which the model is taken not to follow the English samples.
_MAX_DEVIATION_SECONDS = 0.1


def measure_word_offset(transcriber: Transcriber) -> float:
    """Return the offset in seconds, or the manifest's if the model cannot align the samples."""
    # Model-labelled: where whisper-base's attention enters each word, plus its own offset.
    reference_starts = json.loads(WORD_STARTS_PATH.read_bytes())
    offsets = []
    for clip in read_sample_clips():
        if attention_starts := _find_attention_starts(transcriber, clip):
            pairs = zip(reference_starts[clip.audio.stem], attention_starts, strict=True)
            offsets += [reference - attention for reference, attention in pairs]
    if not offsets or np.median(np.abs(offsets - np.median(offsets))) > _MAX_DEVIATION_SECONDS:
        return transcriber.manifest.word_offset_seconds
    return round(float(np.median(offsets)), 2)


def _find_attention_starts(transcriber: Transcriber, clip: Clip) -> list[float]:
    """Return when attention reaches each word but the first, which includes the leading silence.

    The result is empty if the text exceeds the decoder's context.
    """
    special_tokens, samples = transcriber.manifest.special_tokens, read_clip(clip)
    languages = list(special_tokens.languages) or ["en"]
    sot_sequence = special_tokens.build_sot_sequence("en" if "en" in languages else languages[0])
    words = [transcriber.vocabulary.encode(f" {word}") for word in (clip.text or "").split()]
    tokens = sot_sequence + [token for word in words for token in word]
    if len(tokens) > transcriber.manifest.max_tokens:
        return []
    engine = transcriber.engine
    decoder = DecoderState(engine, engine.encode([samples], full_window=False))
    attention = decoder.run_step([tokens], skip=len(sot_sequence) - 1)[1][0]
    frame_count = len(samples) // SAMPLES_PER_ENCODER_FRAME
    attention = expand_attention(attention, decoder.frame_multiplicity[0])[:, :frame_count]
    first_token_indices = np.cumsum([len(word) for word in words[:-1]])
    start_frames = compute_token_boundaries(attention)[first_token_indices]
    return (start_frames * SAMPLES_PER_ENCODER_FRAME / SAMPLE_RATE).tolist()
