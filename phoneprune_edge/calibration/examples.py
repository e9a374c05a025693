"""Calibration examples for each condition that Whisper runs in, since pruning spares only those."""

from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from enum import StrEnum
from random import Random

import numpy as np
import soxr
import torch
from torch import Tensor

from phoneprune_edge.calibration.unsupported_languages import (
    list_other_language_tokens,
    load_foreign_speech,
)
from phoneprune_edge.model.hardware import get_device
from phoneprune_edge.model.whisper import ModelInput
from phoneprune_edge.speech.augmentation import augment_audio, generate_noise
from phoneprune_edge.speech.bundled_data import read_conversational_clips
from phoneprune_edge.speech.clips import read_clip
from phoneprune_edge.speech.transmission import simulate_codec, simulate_telephone
from phoneprune_export.checkpoint import Checkpoint
from phoneprune_export.transforms.padding_compression import (
    NO_PADDING_COMPRESSION,
    PaddingCompression,
)
from phoneprune_runtime.artifact.vocabulary import SpecialTokens
from phoneprune_runtime.audio.constants import (
    SAMPLE_RATE,
    SAMPLES_PER_ENCODER_FRAME,
    WINDOW_SAMPLES,
    Samples,
)
from phoneprune_runtime.languages import UNDETERMINED

# One clip in so many gets each treatment. Fixed periods ensure that a small corpus misses none.
_SHORT_CLIP_PERIOD = 7
_JOINED_PERIOD = 10
_REPLY_PERIOD = 10  # followed by a short clip at another level
_DEGRADATION_PERIOD = 7  # for each of `_DEGRADATIONS`
_NON_SPEECH_PERIOD = 50  # followed by one example of silence and one of noise
# The same for examples.
_FULL_WINDOW_PERIOD = 23
_TIMESTAMP_PERIOD = 4
_PROMPT_PERIOD = 5

_SPEED_PERTURBATION_PROBABILITY = 0.5
_MAX_ATTENUATION_DB = 15  # by which the clips of one window differ
_FOREIGN_EXAMPLE_WEIGHT = 3.0  # such an example has one token, and there are few of them
_MAX_PROMPT_TOKENS = 64
_MAX_CONVERSATIONAL_FRACTION = 0.25
# A language's mean negative log probability, in nats per token, counts within this range.
_LANGUAGE_LOSS_RANGE = (0.15, 0.6)
_BATCH_FRAME_COUNT = 1800


class Condition(StrEnum):
    """What an example exercises. Checkpoints and manifests store these values."""

    SPEECH = "speech"
    SHORT_CLIPS = "short clips"
    JOINED_CLIPS = "joined clips"
    SPEAKER_CHANGES = "changes of speaker and level"
    NOISY_SPEECH = "noisy speech"
    TELEPHONE = "telephone speech"
    LOSSY_CODEC = "lossy codecs"
    SILENCE = "silence"
    NOISE = "noise"
    TIMESTAMPS = "timestamps"
    PLAIN_TEXT = "plain text"
    PROMPTS = "prompts"
    LANGUAGE_DETECTION = "language detection"
    OTHER_LANGUAGES = "other languages"
    FULL_WINDOW = "full window"
    COMPRESSED_PADDING = "folded window"


# By a clip's index modulo `_DEGRADATION_PERIOD`.
_DEGRADATIONS = {
    1: (simulate_telephone, Condition.TELEPHONE),
    3: (simulate_codec, Condition.LOSSY_CODEC),
    6: (augment_audio, Condition.NOISY_SPEECH),
}


@dataclass(frozen=True)
class PseudoLabelledClip:
    """At most one window of audio, and the baseline model's tokens for it."""

    samples: Samples
    tokens: list[int]
    sum_logprob: float = 0  # of `tokens`


@dataclass(frozen=True)
class CalibrationExample(ModelInput):
    """One window and its teacher-forced tokens, of which the SOT token's is language detection."""

    language: str
    conditions: frozenset[Condition]
    prompt_length: int = 0  # leading tokens whose predictions are ignored
    weight: float = 1


def cut_short_clips(clips: Sequence[Samples]) -> list[Samples]:
    """Return the first 1 to 4 s of some `clips`, since voice commands are that short."""
    rng = Random(0)
    return [clip[: int(rng.uniform(1, 4) * SAMPLE_RATE)] for clip in clips[::_SHORT_CLIP_PERIOD]]


def select_conversational_clips(english_clips: Sequence[Samples]) -> list[Samples]:
    """Return bundled conversational English, up to a fraction of the length of `english_clips`.

    Calibration speech is mostly read prose, whose text leaves much of the decoder unmeasured.
    """
    remaining_samples = _MAX_CONVERSATIONAL_FRACTION * sum(map(len, english_clips))
    selected, clips = [], read_conversational_clips()
    for clip in Random(0).sample(clips, len(clips)):
        samples = read_clip(clip)
        remaining_samples -= len(samples)
        if remaining_samples < 0:
            break
        selected.append(samples)
    return selected


def build_examples(
    clips_by_language: dict[str, list[PseudoLabelledClip]],
    checkpoint: Checkpoint,
    padding_compression: PaddingCompression,
    seed: int = 0,
) -> list[CalibrationExample]:
    """Return augmented examples, weighted so that each language's error ratio counts equally."""
    rng, special_tokens = np.random.default_rng(seed), checkpoint.special_tokens
    max_length = checkpoint.dimensions.text_position_count
    windows = [
        (language, clips, condition)
        for language, language_clips in clips_by_language.items()
        for clips, condition in _compose_windows(_rotate(language_clips, seed), rng)
    ]
    examples = []
    history: dict[str, list[int]] = {language: [] for language in clips_by_language}
    for index, (language, clips, audio_condition) in enumerate(windows):
        has_timestamps = (
            special_tokens.first_timestamp is not None and index % _TIMESTAMP_PERIOD == 0
        )
        is_full_window = index % _FULL_WINDOW_PERIOD == 4
        conditions = {
            audio_condition,
            Condition.TIMESTAMPS if has_timestamps else Condition.PLAIN_TEXT,
            Condition.FULL_WINDOW if is_full_window else Condition.COMPRESSED_PADDING,
        }
        prompt = []
        if special_tokens.previous is not None and index % _PROMPT_PERIOD == 3:
            length = rng.integers(1, min(_MAX_PROMPT_TOKENS, max_length // 2))
            prompt = [special_tokens.previous, *history[language][-length:]]
            conditions.add(Condition.PROMPTS)
        elif special_tokens.languages:
            conditions.add(Condition.LANGUAGE_DETECTION)
        history[language] += clips[-1].tokens
        tokens = prompt + _build_token_sequence(special_tokens, language, clips, has_timestamps)
        example = CalibrationExample(
            samples=_concatenate_audio(clips),
            tokens=tokens[:max_length],
            padding_compression=None if is_full_window else padding_compression,
            language=language,
            conditions=frozenset(conditions),
            prompt_length=len(prompt),
        )
        examples.append(example)
    foreign = _build_foreign_examples(clips_by_language, checkpoint, padding_compression, rng)
    return _balance_languages(examples, clips_by_language) + foreign


def make_batches(
    examples: Sequence[CalibrationExample], seed: int = 0
) -> list[list[CalibrationExample]]:
    """Shuffle `examples`, and group them into batches with about as many encoder frames."""
    batches: list[list[CalibrationExample]] = []
    remaining_frames = 0
    for example in Random(seed).sample(examples, len(examples)):
        padding_compression = example.padding_compression or NO_PADDING_COMPRESSION
        positions, _ = padding_compression.select_frames(len(example.samples))
        if len(positions) > remaining_frames:
            batches.append([])
            remaining_frames = _BATCH_FRAME_COUNT
        batches[-1].append(example)
        remaining_frames -= len(positions)
    return batches


def get_token_weights(batch: Sequence[CalibrationExample]) -> Tensor:
    """Return the loss weight of each token of `batch`, which is 0 within a prompt."""
    weights = [
        example.weight if index >= example.prompt_length else 0.0
        for example in batch
        for index in range(len(example.tokens))
    ]
    return torch.tensor(weights, device=get_device())


def _rotate(clips: list[PseudoLabelledClip], offset: int) -> list[PseudoLabelledClip]:
    """Shift each clip's index, which decides its treatment."""
    offset %= len(clips)
    return clips[offset:] + clips[:offset]


def _compose_windows(
    clips: Sequence[PseudoLabelledClip], rng: np.random.Generator
) -> Iterator[tuple[list[PseudoLabelledClip], Condition]]:
    """Yield the clips that make up each window, and the condition of its audio."""
    joined: list[PseudoLabelledClip] = []
    replies = sorted(clips, key=lambda clip: len(clip.samples))[: len(clips) // 4 + 1]
    for index, clip in enumerate(clips):
        if rng.random() < _SPEED_PERTURBATION_PROBABILITY:
            clip = _perturb_speed(clip, rng)
        reply, pause_samples = replies[rng.integers(len(replies))], int(rng.integers(SAMPLE_RATE))
        has_space_for_reply = (
            len(clip.samples) + pause_samples + len(reply.samples) <= WINDOW_SAMPLES
        )
        if index % _JOINED_PERIOD == 0:
            if sum(len(part.samples) for part in [*joined, clip]) > WINDOW_SAMPLES:
                yield _vary_levels(joined, rng), Condition.JOINED_CLIPS
                joined = []
            joined.append(clip)
        elif index % _REPLY_PERIOD == 5 and has_space_for_reply:
            padded = replace(clip, samples=np.pad(clip.samples, (0, pause_samples)))
            yield _vary_levels([padded, reply], rng), Condition.SPEAKER_CHANGES
        elif index % _DEGRADATION_PERIOD in _DEGRADATIONS and clip.samples.any():
            apply_degradation, condition = _DEGRADATIONS[index % _DEGRADATION_PERIOD]
            yield [replace(clip, samples=apply_degradation(clip.samples, rng))], condition
        else:
            is_short = len(clip.samples) <= 4 * SAMPLE_RATE
            yield [clip], Condition.SHORT_CLIPS if is_short else Condition.SPEECH
        if index % _NON_SPEECH_PERIOD == 0:
            sample_count = int(rng.uniform(1, 8) * SAMPLE_RATE)
            yield [PseudoLabelledClip(np.zeros(sample_count, np.float32), [])], Condition.SILENCE
            noise = generate_noise(sample_count, 10 ** rng.uniform(-3.5, -1.5), rng)
            yield [PseudoLabelledClip(noise, [])], Condition.NOISE
    yield _vary_levels(joined, rng), Condition.JOINED_CLIPS


def _perturb_speed(clip: PseudoLabelledClip, rng: np.random.Generator) -> PseudoLabelledClip:
    """Change tempo and pitch, so that a few speakers represent many. The result fits a window."""
    speed = rng.uniform(max(0.87, len(clip.samples) / WINDOW_SAMPLES + 1e-3), 1.15)
    return replace(clip, samples=soxr.resample(clip.samples, SAMPLE_RATE * speed, SAMPLE_RATE))


def _vary_levels(
    clips: Sequence[PseudoLabelledClip], rng: np.random.Generator
) -> list[PseudoLabelledClip]:
    """Bring `clips` to the first one's RMS level, and attenuate each at random."""
    levels = [max(float(clip.samples.std()), 1e-5) for clip in clips]
    gains = 10 ** (-rng.uniform(0, _MAX_ATTENUATION_DB, len(clips)) / 20)
    return [
        replace(clip, samples=(clip.samples * float(gain * levels[0] / level)).clip(-1, 1))
        for clip, level, gain in zip(clips, levels, gains, strict=True)
    ]


def _concatenate_audio(clips: Sequence[PseudoLabelledClip]) -> Samples:
    if len(clips) == 1:
        return clips[0].samples  # a copy would double the audio in memory
    return np.concatenate([clip.samples for clip in clips])


def _build_token_sequence(
    special_tokens: SpecialTokens,
    language: str,
    clips: Sequence[PseudoLabelledClip],
    has_timestamps: bool,
) -> list[int]:
    sot_sequence = special_tokens.build_sot_sequence(language)
    text_tokens = [token for clip in clips for token in clip.tokens]
    first_timestamp = special_tokens.first_timestamp
    if not has_timestamps or not text_tokens or first_timestamp is None:
        return sot_sequence + text_tokens
    sequence, end_sample = sot_sequence[:-1], 0  # without <|notimestamps|>
    for clip in clips:
        start_sample, end_sample = end_sample, end_sample + len(clip.samples)
        sequence.append(first_timestamp + start_sample // SAMPLES_PER_ENCODER_FRAME)
        sequence += clip.tokens
        sequence.append(first_timestamp + end_sample // SAMPLES_PER_ENCODER_FRAME)
    return sequence


def _balance_languages(
    examples: list[CalibrationExample], clips_by_language: dict[str, list[PseudoLabelledClip]]
) -> list[CalibrationExample]:
    """Give each language a total weight that is inversely proportional to the model's loss on it.

    A given KL divergence multiplies the errors most where the model is most confident.
    """
    token_counts: Counter[str] = Counter()
    for example in examples:
        token_counts[example.language] += len(example.tokens) - example.prompt_length
    priorities = {
        language: 1 / _compute_mean_loss(clips) for language, clips in clips_by_language.items()
    }
    normalizer = token_counts.total() / sum(priorities.values())
    weights = {code: normalizer * priorities[code] / count for code, count in token_counts.items()}
    return [replace(example, weight=weights[example.language]) for example in examples]


def _compute_mean_loss(clips: Sequence[PseudoLabelledClip]) -> float:
    token_count = max(sum(len(clip.tokens) for clip in clips), 1)
    mean_loss = -sum(clip.sum_logprob for clip in clips) / token_count
    return float(np.clip(mean_loss, *_LANGUAGE_LOSS_RANGE))


def _build_foreign_examples(
    languages: Collection[str],
    checkpoint: Checkpoint,
    padding_compression: PaddingCompression,
    rng: np.random.Generator,
) -> list[CalibrationExample]:
    """Return the language-detection step alone, on many languages whose text need not survive."""
    if not list_other_language_tokens(checkpoint, languages):
        return []
    return [
        CalibrationExample(
            samples=augment_audio(samples, rng),
            tokens=[checkpoint.special_tokens.start],
            padding_compression=padding_compression,
            language=UNDETERMINED,
            conditions=frozenset({Condition.OTHER_LANGUAGES}),
            weight=_FOREIGN_EXAMPLE_WEIGHT,
        )
        for samples in load_foreign_speech()
    ]
