"""Tiny random Whisper checkpoints and small corpora, made without the network."""

import json
import shutil

import numpy as np
import soundfile
import torch
import transformers
from transformers.convert_slow_tokenizer import bytes_to_unicode

from phoneprune_edge.phonetics.alignment import Interval, Word, write_alignment
from phoneprune_edge.speech.bundled_data import read_sample_clips
from phoneprune_runtime.audio import read_audio
from phoneprune_runtime.audio.constants import SAMPLE_RATE

TRANSCRIPT = "a b"  # of every clip of a tiny corpus
_LEXICON = {
    "latter": "L AE1 T ER0",
    "ladder": "L AE1 D ER0",
    "tie": "T AY1",
    "die": "D AY1",
    "spy": "S P AY1",
    "pie": "P AY1",
    "buy": "B AY1",
}
_DIMENSIONS = {
    "d_model": 32,
    "encoder_layers": 2,
    "decoder_layers": 2,
    "encoder_attention_heads": 2,
    "decoder_attention_heads": 2,
    "encoder_ffn_dim": 48,
    "decoder_ffn_dim": 48,
    "max_target_positions": 40,
}


def write_tiny_checkpoint(
    directory,
    text_tokens=256,
    timestamps=True,
    added=(),
    languages=("en", "ko", "ja"),
    fixed_text=None,
    **dimensions,
):
    """Write a checkpoint whose first 256 tokens are bytes. With 50,256 it is English-only.

    Random weights loop on any audio, so every clip takes all the fallbacks. With `fixed_text` the
    model instead detects its first language, outputs that text and stops, which is much faster.
    """
    tokenizer = _create_tokenizer(text_tokens, timestamps, added, languages)
    end_token = text_tokens
    config = transformers.WhisperConfig(
        vocab_size=len(tokenizer),
        pad_token_id=end_token,
        bos_token_id=end_token,
        eos_token_id=end_token,
        decoder_start_token_id=end_token + 1,
        begin_suppress_tokens=[32, end_token],
        suppress_tokens=[35],
        **(_DIMENSIONS | dimensions),
    )
    torch.manual_seed(0)
    network = transformers.WhisperForConditionalGeneration(config)
    with torch.no_grad():  # biases and norms start constant, which would hide mistakes in them
        for parameter in network.parameters():
            parameter += 0.1 * torch.randn_like(parameter)
        if fixed_text is not None:
            _force_output(network.model.decoder, fixed_text, end_token)
    network.save_pretrained(directory)
    tokenizer.save_pretrained(directory)
    return directory


def _create_tokenizer(text_token_count, has_timestamps, added_tokens, languages):
    byte_pieces = [bytes_to_unicode()[byte] for byte in range(256)]
    word_pieces = [f"w{index}" for index in range(text_token_count - 256)]
    pieces = [*byte_pieces, *word_pieces, "<|endoftext|>"]
    vocabulary = {piece: index for index, piece in enumerate(pieces)}
    tokenizer = transformers.WhisperTokenizer(vocab=vocabulary, merges=[])
    names = ["startoftranscript", *languages, "translate", "transcribe", "startofprev"]
    names += ["nospeech", "notimestamps"]
    tokenizer.add_tokens([f"<|{name}|>" for name in names], special_tokens=True)
    if has_timestamps:
        tokenizer.add_tokens([f"<|{step / 50:.2f}|>" for step in range(1501)])
    tokenizer.add_tokens(list(added_tokens))
    return tokenizer


def _force_output(decoder, text, end_token):
    """Point each position's embedding at the token that is to follow it."""
    first_language_token = end_token + 2
    next_tokens = [first_language_token] * 3 + list(text.encode())  # the SOT sequence has 4 tokens
    positions = decoder.embed_positions.weight
    next_tokens += [end_token] * (len(positions) - len(next_tokens))
    positions += 20 * decoder.embed_tokens.weight[next_tokens]
    decoder.layer_norm.weight *= 4


def make_aligned_words(count):
    """Return `count` words of 0.5 s each, with phones of 0.1 s."""
    words = []
    for word_index in range(count):
        label, start = list(_LEXICON)[word_index % len(_LEXICON)], word_index * 0.5
        phones = tuple(
            Interval(round(start + index / 10, 2), round(start + (index + 1) / 10, 2), phone)
            for index, phone in enumerate(_LEXICON[label].split())
        )
        words.append(Word(start, phones[-1].end, label, phones))
    return words


def write_manifest(directory, rows):
    lines = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)
    (directory / "manifest.jsonl").write_text(lines, encoding="utf-8")
    return directory


def write_tiny_corpus(directory, clips=20, language="en", seconds=12):
    """Write speech with made-up labels, which can drive pruning but not measure accuracy."""
    directory.mkdir(exist_ok=True)
    speech = np.concatenate([read_audio(clip.audio) for clip in read_sample_clips()])
    words, rows = make_aligned_words(min(2 * seconds, 14)), []
    for index in range(clips):
        path = directory / f"{index}.flac"
        soundfile.write(path, np.roll(speech, 9000 * index)[: seconds * SAMPLE_RATE], SAMPLE_RATE)
        write_alignment(words, seconds, path.with_suffix(".TextGrid"))
        rows.append(
            {"audio": path.name, "text": TRANSCRIPT, "language": language, "speaker": index // 2}
        )
    return write_manifest(directory, rows)


def copy_directory(directory, parent):
    return shutil.copytree(directory, parent / f"copy-of-{directory.name}")
