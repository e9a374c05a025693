"""What a stored artifact or pruned checkpoint computes, in a form that JSON can hold."""

from pathlib import Path

from phoneprune_edge.model.whisper import Whisper
from phoneprune_edge.speech.bundled_data import read_sample_clips
from phoneprune_export.checkpoint_storage import load_checkpoint
from phoneprune_runtime import Transcriber
from phoneprune_runtime.audio.reading import read_audio
from phoneprune_runtime.inference.decoder_state import DecoderState

FORMAT_1 = Path(__file__).parent / "format1"
_FORCED_TOKENS = list(b"forced")
_LETTERS = slice(ord("a"), ord("z") + 1)


def compute_artifact_outputs(directory):
    """Return the greedy transcript, and the letters' log probabilities under teacher forcing."""
    transcriber, samples = Transcriber(directory), read_audio(read_sample_clips()[0].audio)
    transcript = transcriber.transcribe(samples, "en", vad=False, temperature=0)
    decoder = DecoderState(transcriber.engine, transcriber.engine.encode([samples], False))
    logits, _ = decoder.run_step(
        [transcriber.manifest.special_tokens.build_sot_sequence("en") + _FORCED_TOKENS]
    )
    return {"tokens": transcript.tokens, "log_probabilities": _select_letters(logits[0])}


def compute_checkpoint_outputs(directory):
    """Return the letters' log probabilities under teacher forcing, with the stored codes."""
    checkpoint, samples = load_checkpoint(directory), read_audio(read_sample_clips()[0].audio)
    tokens = checkpoint.special_tokens.build_sot_sequence("en") + _FORCED_TOKENS
    logits = Whisper(checkpoint.dequantize()).compute_logits(samples, tokens)
    return {"log_probabilities": _select_letters(logits.log_softmax(-1).numpy())}


def _select_letters(log_probabilities):
    return log_probabilities[-len(_FORCED_TOKENS) :, _LETTERS].astype(float).round(3).tolist()
