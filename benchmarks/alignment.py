"""Measure the boundary errors of forced alignment.

A corpus with TextGrids is compared with them. In any other, clips are concatenated, and the aligned
word boundaries are compared with the known junctions.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from difflib import SequenceMatcher
from pathlib import Path
from tempfile import TemporaryDirectory

import click
import numpy as np
import soundfile

from benchmarks.command import run_benchmark
from benchmarks.reference_alignments import require_alignment
from phoneprune_edge import align_speech
from phoneprune_edge.phonetics.alignment import Word
from phoneprune_edge.phonetics.g2p import run_g2p
from phoneprune_edge.speech.clips import Clip
from phoneprune_edge.speech.corpus import read_corpora
from phoneprune_runtime.audio.constants import SAMPLE_RATE, Samples
from phoneprune_runtime.audio.reading import read_audio

_CLIPS_PER_RECORDING = 3
_FRAME_SAMPLES = SAMPLE_RATE // 100
_SMOOTHING_FRAMES = 5
_PEAK_TO_SILENCE_POWER_RATIO = 300


@dataclass(frozen=True)
class JunctionErrors:
    """The distance from each true junction to the gap between the words on its two sides."""

    aligned_seconds: np.ndarray
    uniform_seconds: np.ndarray  # of a baseline in which all phones have the same duration


@dataclass(frozen=True)
class _Concatenation:
    """A recording of several clips."""

    path: Path
    junction_word_indices: list[int]  # of the first word after each junction
    junction_seconds: np.ndarray
    duration_seconds: float


def compute_boundary_errors(clips: Sequence[Clip], textgrid_directory: Path) -> np.ndarray:
    """Return the error in seconds of the start and the end of each reference phone.

    It is infinite where the TextGrid in `textgrid_directory` has no corresponding phone.
    """
    errors = []
    for clip in clips:
        reference_words = require_alignment(clip.alignment)
        words = require_alignment(textgrid_directory / f"{clip.audio.stem}.TextGrid")
        matched_words = _match_words(reference_words, words)
        for index, reference_word in enumerate(reference_words):
            errors += _compute_phone_errors(reference_word, matched_words.get(index))
    return np.round(errors, 4)


def _match_words(reference_words: Sequence[Word], words: Sequence[Word]) -> dict[int, Word]:
    """Return the `words` that match a reference word, by the index of that reference word."""
    reference_labels = [word.label.lower() for word in reference_words]
    labels = [word.label.lower() for word in words]
    matcher = SequenceMatcher(None, reference_labels, labels, autojunk=False)
    return {
        block.a + offset: words[block.b + offset]
        for block in matcher.get_matching_blocks()
        for offset in range(block.size)
    }


def _compute_phone_errors(reference_word: Word, word: Word | None) -> list[float]:
    if word is None or len(word.phones) != len(reference_word.phones):
        return [np.inf, np.inf] * len(reference_word.phones)
    errors = []
    for expected, actual in zip(reference_word.phones, word.phones, strict=True):
        errors += [abs(expected.start - actual.start), abs(expected.end - actual.end)]
    return errors


def measure_junction_errors(
    clips: Sequence[Clip], model: str, scratch_directory: Path
) -> JunctionErrors:
    """Concatenate `clips` in groups, align each group, and return the errors at the junctions."""
    recordings = []
    for start in range(0, len(clips) - _CLIPS_PER_RECORDING + 1, _CLIPS_PER_RECORDING):
        group = clips[start : start + _CLIPS_PER_RECORDING]
        recordings.append(_write_concatenation(group, scratch_directory / f"{start}.wav"))
    textgrid_directory = scratch_directory / "textgrids"
    align_speech(scratch_directory, textgrid_directory, languages=clips[0].language, model=model)

    aligned_errors, uniform_errors = [], []
    for recording in recordings:
        words = require_alignment(textgrid_directory / f"{recording.path.stem}.TextGrid")
        phone_counts = np.cumsum([len(word.phones) for word in words])
        uniform_word_ends = phone_counts / phone_counts[-1] * recording.duration_seconds
        for index, junction in zip(
            recording.junction_word_indices, recording.junction_seconds, strict=True
        ):
            gap_start, gap_end = words[index - 1].end, words[index].start
            aligned_errors.append(max(gap_start - junction, junction - gap_end, 0))
            uniform_errors.append(abs(uniform_word_ends[index - 1] - junction))
    return JunctionErrors(np.array(aligned_errors), np.array(uniform_errors))


def _write_concatenation(clips: Sequence[Clip], path: Path) -> _Concatenation:
    """Write the audio and its transcript. Silence is trimmed, so no pause reveals a junction."""
    parts = [_trim_silence(read_audio(clip.audio)) for clip in clips]
    soundfile.write(path, np.concatenate(parts), SAMPLE_RATE)
    texts = [f"{clip.text}。" for clip in clips]
    path.with_suffix(".lab").write_text(" ".join(texts), encoding="utf-8")
    word_counts = [
        len(run_g2p(" ".join(texts[:clip_count]), clips[0].language))
        for clip_count in range(1, len(clips))
    ]
    end_seconds = np.cumsum([len(part) / SAMPLE_RATE for part in parts])
    return _Concatenation(path, word_counts, end_seconds[:-1], end_seconds[-1])


def _trim_silence(samples: Samples) -> Samples:
    frame_count = len(samples) // _FRAME_SAMPLES
    frames = samples[: frame_count * _FRAME_SAMPLES].reshape(frame_count, _FRAME_SAMPLES)
    power = np.convolve(np.square(frames).mean(axis=1), np.ones(_SMOOTHING_FRAMES), "same")
    active_frames = np.flatnonzero(power > power.max() / _PEAK_TO_SILENCE_POWER_RATIO)
    return samples[active_frames[0] * _FRAME_SAMPLES : (active_frames[-1] + 1) * _FRAME_SAMPLES]


def _format_accuracy(errors: np.ndarray, *tolerances_ms: int) -> str:
    return ", ".join(f"{np.mean(errors <= ms / 1000):.1%} within {ms} ms" for ms in tolerances_ms)


@click.command(help=__doc__)
@click.argument("speech", type=Path, nargs=-1, required=True)
@click.option("--model", default="openai/whisper-base")
def main(speech: tuple[Path, ...], model: str) -> None:
    for corpus in speech:
        clips = read_corpora([corpus])
        with TemporaryDirectory() as scratch_directory:
            if clips[0].alignment:
                textgrid_directory = Path(scratch_directory, "textgrids")
                align_speech(corpus, textgrid_directory, model=model)
                errors = compute_boundary_errors(clips, textgrid_directory)
                accuracy = _format_accuracy(errors, 20, 40)
                click.echo(f"{corpus.name}: {len(errors)} boundaries, {accuracy}")
                click.echo(f"  unmatched, and counted as misses: {np.isinf(errors).mean():.1%}")
            else:
                junction_errors = measure_junction_errors(clips, model, Path(scratch_directory))
                errors = junction_errors.aligned_seconds
                accuracy = _format_accuracy(errors, 40, 100)
                uniform_accuracy = _format_accuracy(junction_errors.uniform_seconds, 40, 100)
                click.echo(f"{corpus.name}: {len(errors)} junctions, {accuracy}")
                click.echo(f"  with uniform phone durations: {uniform_accuracy}")


if __name__ == "__main__":
    run_benchmark(main)
