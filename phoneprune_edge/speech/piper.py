"""English text-to-speech with Piper voices, with phone times from the duration predictor."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np
import onnx
import soxr
from huggingface_hub import hf_hub_download

from phoneprune_edge.common.hub import configure_hub_client
from phoneprune_edge.phonetics.alignment import Interval, Word
from phoneprune_edge.phonetics.contrasts import (
    ContrastTable,
    Triphone,
    list_triphones,
    load_contrast_tables,
)
from phoneprune_edge.phonetics.g2p import get_english_phones
from phoneprune_runtime.audio.constants import SAMPLE_RATE, Samples
from phoneprune_runtime.errors import InputError, get_first_line
from phoneprune_runtime.inference.sessions import onnxruntime

_VOICE_REPOSITORY = "rhasspy/piper-voices"
_START_SYMBOL, _PAD_SYMBOL, _END_SYMBOL = "^", "_", "$"
_NOISE_SCALE, _DURATION_NOISE_SCALE = 0.667, 0.8

# Words of the bundled sentences for which CMUdict has no entry, or a wrong first entry.
_LEXICON_OVERRIDES = {
    "clasping": "K L AE1 S P IH0 NG", "close": "K L OW1 Z", "hummed": "HH AH1 M D",
    "lead": "L IY1 D", "live": "L IH1 V", "lives": "L AY1 V Z", "read": "R IY1 D",
    "refund": "R IY1 F AH2 N D", "subject": "S AH1 B JH IH0 K T", "tears": "T IH1 R Z",
    "to": "T AH0", "use": "Y UW1 Z", "was": "W AH0 Z", "wind": "W IH1 N D",
}  # fmt: skip

# eSpeak's British IPA. All the voices in use were trained on it, including the American ones,
# which add their own flaps and rhoticity. An entry with a stress digit takes precedence.
_ARPABET_TO_ESPEAK = {
    "AA": "ɒ", "AE": "a", "AH": "ʌ", "AH0": "ə", "AO": "ɔː", "AW": "aʊ", "AY": "aɪ", "EH": "ɛ",
    "ER": "ɜː", "ER0": "ə", "EY": "eɪ", "IH": "ɪ", "IY": "iː", "IY0": "i", "OW": "əʊ", "OY": "ɔɪ",
    "UH": "ʊ", "UW": "uː", "CH": "tʃ", "DH": "ð", "G": "ɡ", "HH": "h", "JH": "dʒ", "NG": "ŋ",
    "R": "ɹ", "SH": "ʃ", "TH": "θ", "Y": "j", "ZH": "ʒ",
}  # fmt: skip
_STRESS_MARKS = {"1": "ˈ", "2": "ˌ"}
_UNSTRESSED_WORD = re.compile(
    "am|an|are|as|at|be|been|but|by|can|could|for|from|had|has|have|he|her|him|his|i|in|is|it|its|"
    "me|my|of|on|or|shall|she|should|than|that|their|them|they|we|were|which|will|with|would|you|"
    "your"
)


@dataclass(frozen=True)
class Voice:
    session: onnxruntime.InferenceSession  # outputs the waveform, then the frames per input ID
    symbol_ids: dict[str, list[int]]
    sample_rate: int


@dataclass(frozen=True)
class _PhoneSpan:
    """A phone's range of indices in the input symbols."""

    label: str
    start: int
    stop: int


def load_voice(name: str) -> Voice:
    """Download and load the voice `name`, such as "en_US-john-medium"."""
    model_file = f"en/{name.replace('-', '/')}/{name}.onnx"
    try:
        with configure_hub_client():
            model_path = hf_hub_download(_VOICE_REPOSITORY, model_file)
            config_path = hf_hub_download(_VOICE_REPOSITORY, f"{model_file}.json")
    except OSError as error:
        raise InputError(
            f"cannot download the Piper voice {name} ({get_first_line(error)}): "
            "run once with network access, or pass --calibration"
        ) from error
    model, config = onnx.load(model_path), json.loads(Path(config_path).read_bytes())
    # The graph's only Ceil node rounds the predicted durations up to whole frames.
    (ceil_node,) = (node for node in model.graph.node if node.op_type == "Ceil")
    model.graph.output.append(onnx.helper.make_empty_tensor_value_info(ceil_node.output[0]))
    options = onnxruntime.SessionOptions()
    options.add_session_config_entry("session.force_spinning_stop", "1")
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    return Voice(session, config["phoneme_id_map"], config["audio"]["sample_rate"])


def synthesize_speech(
    voice: Voice, text: str, speed: float = 1, pitch: float = 1
) -> tuple[Samples, list[Word]]:
    """Return the audio of `text` and its alignment.

    A `speed` above 1 is faster. `pitch` scales all frequencies by resampling, which simulates
    another vocal tract length.
    """
    symbols, word_spans = _phonemize_text(text)
    input_ids = []
    for symbol in symbols:
        input_ids += [voice.symbol_ids[symbol][0], voice.symbol_ids[_PAD_SYMBOL][0]]
    input_ids += voice.symbol_ids[_END_SYMBOL]
    length_scale = pitch / speed  # resampling divides the duration by `pitch`
    inputs = {
        "input": np.array([input_ids]),
        "input_lengths": np.array([len(input_ids)]),
        "scales": np.array([_NOISE_SCALE, length_scale, _DURATION_NOISE_SCALE], np.float32),
    }
    waveform, frame_counts = (output.ravel() for output in voice.session.run(None, inputs))
    samples = soxr.resample(waveform, voice.sample_rate * pitch, SAMPLE_RATE)
    seconds_per_frame = len(samples) / SAMPLE_RATE / frame_counts.sum()
    # Each symbol's duration includes that of the pad that follows it.
    times = (np.append(0, frame_counts.cumsum())[::2] * seconds_per_frame).tolist()
    words = []
    for word, spans in word_spans:
        phones = tuple(Interval(times[span.start], times[span.stop], span.label) for span in spans)
        words.append(Word(phones[0].start, phones[-1].end, word, phones))
    return samples, words


def get_phones(word: str) -> list[str]:
    """Return the ARPAbet phones with which `word` is synthesized."""
    if word in _LEXICON_OVERRIDES:
        return _LEXICON_OVERRIDES[word].split()
    return get_english_phones(word)


def _phonemize_text(text: str) -> tuple[list[str], list[tuple[str, list[_PhoneSpan]]]]:
    """Return Piper's input symbols, and each word with the spans of its phones."""
    symbols = [_START_SYMBOL]
    word_spans = []
    for word, punctuation in re.findall(r"([a-z']+)([,.;?!]?)", text.lower()):
        spans = []
        for phone, phone_symbols in _phonemize_word(word):
            spans.append(_PhoneSpan(phone, len(symbols), len(symbols) + len(phone_symbols)))
            symbols += phone_symbols
        word_spans.append((word, spans))
        symbols += f"{punctuation} "
    return symbols[:-1], word_spans  # without the trailing space


def _phonemize_word(word: str) -> Iterator[tuple[str, str]]:
    """Yield each ARPAbet phone of `word` with its eSpeak symbols."""
    is_unstressed = _UNSTRESSED_WORD.fullmatch(word) is not None
    for triphone in list_triphones(get_phones(word)):
        stress_mark = "" if is_unstressed else _STRESS_MARKS.get(triphone.center[-1], "")
        yield triphone.center, stress_mark + _convert_to_espeak(triphone)


def _convert_to_espeak(triphone: Triphone) -> str:
    table = _load_english_table()
    phoneme = table.get_phoneme(triphone.center)
    if table.matches_pattern("* AA|AO R", triphone):
        return "ɑ" if phoneme == "AA" else "ɔ"
    if table.matches_pattern("vowel R *", triphone):
        # Non-rhotic: /r/ is written only before a vowel, and is otherwise a length mark or schwa.
        length_mark = "ː" if table.matches_pattern("AA|AO R *", triphone) else ""
        linking_r = "ɹ" if table.matches_pattern("* R vowel", triphone) else ""
        return (length_mark + linking_r) or "ə"
    phone = triphone.center
    symbols = _ARPABET_TO_ESPEAK.get(phone) or _ARPABET_TO_ESPEAK.get(phoneme, phone.lower())
    return symbols + "ɹ" if table.matches_pattern("* ER vowel", triphone) else symbols


@cache
def _load_english_table() -> ContrastTable:
    return load_contrast_tables()["en"]
