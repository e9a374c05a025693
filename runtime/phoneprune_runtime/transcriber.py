"""The public API for transcribing audio with an artifact."""

import os
from collections.abc import Generator, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path

from phoneprune_runtime.artifact.manifest import RUNTIME_TARGETS, TOKENS_FILE, read_manifest
from phoneprune_runtime.artifact.vocabulary import Vocabulary
from phoneprune_runtime.audio.constants import SAMPLE_RATE
from phoneprune_runtime.audio.pcm import PcmDecoder
from phoneprune_runtime.audio.reading import Audio, AudioStream
from phoneprune_runtime.audio.segmentation import VadSegmenter, Window
from phoneprune_runtime.decoding.fallback import DecodingResult
from phoneprune_runtime.decoding.language_detection import create_language_detector
from phoneprune_runtime.decoding.no_speech import is_audible
from phoneprune_runtime.decoding.options import DecodingOptions, require_task
from phoneprune_runtime.decoding.prompt import build_prompt_tokens
from phoneprune_runtime.decoding.recognition import Recognizer
from phoneprune_runtime.decoding.runner import ModelRunner
from phoneprune_runtime.decoding.segments import (
    Segment,
    Word,
    count_language_seconds,
    find_main_language,
    join_text,
)
from phoneprune_runtime.errors import InputError
from phoneprune_runtime.inference.engine import Engine
from phoneprune_runtime.inference.hardware import resolve_thread_count
from phoneprune_runtime.languages import LanguageRequest, resolve_candidates
from phoneprune_runtime.live import DEFAULT_PAUSE_SECONDS, LiveStream


@dataclass(frozen=True)
class Transcript:
    """The result for one recording.

    Attributes:
        segments: The segments, in order.
        language: The language spoken longest; None if there were several candidates and no text.
        duration: The seconds of audio.
        retries: The number of further decoding passes, for repetition loops and skipped speech.
        looped: Whether a repetition loop persisted through every retry and was truncated, so that
            words may be missing.
        timings: The seconds spent in the stages "audio", "encoder", "decoder" and "words".
        warnings: A line for each span of audio or speech that may be missing, with its position.
    """

    segments: list[Segment]
    language: str | None
    duration: float
    retries: int
    looped: bool
    timings: dict[str, float]
    warnings: list[str] = field(default_factory=list)

    @property
    def text(self) -> str:
        """The text of all segments."""
        return join_text(self.segments)

    @property
    def words(self) -> list[Word]:
        """The words of all segments."""
        return [word for segment in self.segments for word in segment.words]

    @property
    def tokens(self) -> list[int]:
        """The token ids of all segments, in the artifact's vocabulary."""
        return [token for segment in self.segments for token in segment.tokens]


class Transcription:
    """A recording in progress. Iterating yields each segment once, as it is decoded.

    Attributes:
        audio: The stream that is being read.
        warnings: The lines of `Transcript.warnings` so far.
        steps: A generator that does one short unit of work at a time, and yields its segments
            (often none), so that a caller can report progress or cancel in between.
    """

    def __init__(self, recognizer: Recognizer, audio: AudioStream) -> None:
        self.audio = audio
        self.warnings: list[str] = []
        self.steps = self._run_steps()
        self._recognizer = recognizer
        self._sample_count = 0
        self._audio_warning_count = 0
        self._retry_count = 0
        self._has_truncated_loop = False
        self._language_seconds: dict[str, float] = {}

    def __iter__(self) -> Iterator[Segment]:
        return chain.from_iterable(self.steps)

    @property
    def position(self) -> float:
        """The seconds of audio read so far."""
        return self._sample_count / SAMPLE_RATE

    @property
    def language(self) -> str | None:
        """The language that has been spoken longest so far."""
        return find_main_language(self._language_seconds) or self._recognizer.fixed_language

    def transcript(self, segments: list[Segment]) -> Transcript:
        """Make a transcript of the recording so far.

        Args:
            segments: The segments that iteration has yielded. This object does not keep them.

        Returns:
            `segments` with the current language, duration, counters, timings and warnings.
        """
        return Transcript(
            segments=segments,
            language=self.language,
            duration=self.position,
            retries=self._retry_count,
            looped=self._has_truncated_loop,
            timings=self._recognizer.runner.timings,
            warnings=list(self.warnings),
        )

    def _run_steps(self) -> Generator[list[Segment], None, None]:
        recognizer = self._recognizer
        chunks = iter(self.audio)
        segmenter = VadSegmenter(recognizer.create_vad())
        batch_size = recognizer.runner.options.batch_size
        queue: list[Window] = []
        has_ended = False
        while not has_ended:
            with recognizer.runner.measure_time("audio"):
                chunk = next(chunks, None)
                if chunk is None:
                    has_ended = True
                    windows = segmenter.finish()
                else:
                    self._sample_count += len(chunk)
                    windows = segmenter.push(chunk)
                queue += filter(is_audible, windows)
            self.warnings += self.audio.warnings[self._audio_warning_count :]
            self._audio_warning_count = len(self.audio.warnings)
            yield []
            while len(queue) >= recognizer.count_needed_windows() or (queue and has_ended):
                batch, queue = queue[:batch_size], queue[batch_size:]
                result = recognizer.recognize(batch, lookahead=queue)
                self._record_result(result)
                yield result.segments

    def _record_result(self, result: DecodingResult) -> None:
        self.warnings += [f"{self.audio.name}: {warning}" for warning in result.warnings]
        self._retry_count += result.retry_count
        self._has_truncated_loop |= result.has_truncated_loop
        self._language_seconds = count_language_seconds(result.segments, self._language_seconds)


class Transcriber:
    """A loaded artifact. Threads may share it.

    Args:
        directory: The artifact's directory.
        threads: The number of intra-op threads. By default, the physical cores, up to 4.
        trace_directory: If given, ONNX Runtime's profiler records each operator's time there.

    Raises:
        InputError: If `threads` is out of range, or if the artifact is missing, damaged or
            exported for another runtime.
    """

    def __init__(
        self,
        directory: str | os.PathLike[str],
        threads: int | None = None,
        *,
        trace_directory: Path | None = None,
    ) -> None:
        self.threads = resolve_thread_count(threads)
        self.manifest = read_manifest(Path(directory))
        if self.manifest.target not in RUNTIME_TARGETS:
            raise InputError(
                f"{directory} is for {self.manifest.target}: `verify` runs it there. "
                "For this runtime, export with --target native"
            )
        self.engine = Engine(Path(directory), self.threads, trace_directory)
        self.vocabulary = Vocabulary(Path(directory, TOKENS_FILE).read_bytes())

    def transcribe(
        self,
        audio: Audio,
        language: LanguageRequest = None,
        *,
        sample_rate: int | None = None,
        audio_track: int | None = None,
        prompt: str = DecodingOptions.prompt,
        hotwords: str | Sequence[str] = DecodingOptions.hotwords,
        translate: bool = DecodingOptions.translate,
        beam_size: int = DecodingOptions.beam_size,
        temperature: float | Sequence[float] = DecodingOptions.temperature,
        vad: bool = DecodingOptions.vad,
        batch_size: int = DecodingOptions.batch_size,
        full_window: bool = DecodingOptions.full_window,
    ) -> Transcript:
        """Transcribe a whole recording.

        None for any of the options from `prompt` on selects its default.

        Args:
            audio: A path, bytes or a binary file object in any format that FFmpeg decodes, or a
                NumPy array of samples.
            language: A language code, locale or name, or a list of candidates to detect among.
                By default, the candidates are all of the artifact's languages.
            sample_rate: The rate of an array in Hz, by default 16,000. A file states its own.
            audio_track: The 0-based index among a file's audio tracks, instead of its default one.
            prompt: Text that precedes each window. Its end is kept if it exceeds half of the
                decoder's context.
            hotwords: Names or terms to favor. They precede `prompt`, within the same token budget.
            translate: Whether to translate the speech to English.
            beam_size: The number of beams at temperature 0, up to 16. 1 is greedy search.
            temperature: One or more temperatures from 0 to 1. The first is always used, and the
                others are the temperature fallback after a repetition loop. Above 0, tokens are
                sampled with a fixed seed.
            vad: Whether to skip audio without speech, and to retry speech that the decoder skips.
            batch_size: The number of windows to decode at once, up to 16. Fewer take less memory.
            full_window: Whether to encode all 30 s of each window, without padding compression.

        Returns:
            The segments with their words and timestamps, and the warnings.

        Raises:
            InputError: If the audio cannot be read, an option is invalid, or the artifact does
                not support the language or translation.
        """
        transcription = self.stream(
            audio,
            language,
            sample_rate=sample_rate,
            audio_track=audio_track,
            prompt=prompt,
            hotwords=hotwords,
            translate=translate,
            beam_size=beam_size,
            temperature=temperature,
            vad=vad,
            batch_size=batch_size,
            full_window=full_window,
        )
        return transcription.transcript(list(transcription))

    def stream(
        self,
        audio: Audio,
        language: LanguageRequest = None,
        *,
        sample_rate: int | None = None,
        audio_track: int | None = None,
        prompt: str = DecodingOptions.prompt,
        hotwords: str | Sequence[str] = DecodingOptions.hotwords,
        translate: bool = DecodingOptions.translate,
        beam_size: int = DecodingOptions.beam_size,
        temperature: float | Sequence[float] = DecodingOptions.temperature,
        vad: bool = DecodingOptions.vad,
        batch_size: int = DecodingOptions.batch_size,
        full_window: bool = DecodingOptions.full_window,
    ) -> Transcription:
        """Transcribe a recording incrementally, in memory that does not grow with its length.

        Args:
            audio: A path, bytes, a binary file object or a NumPy array, as for `transcribe`.
            language: A language, or a list of candidates. By default, all of the artifact's.
            sample_rate: The rate of an array in Hz, by default 16,000.
            audio_track: The 0-based index among a file's audio tracks, instead of its default one.
            prompt, hotwords, translate, beam_size, temperature, vad, batch_size, full_window:
                The decoding options, as for `transcribe`.

        Returns:
            An iterable of segments, which reads and decodes the audio as it is consumed.

        Raises:
            InputError: If an option is invalid, or the artifact does not support the language or
                translation. Audio that cannot be read raises it during iteration.
        """
        options = DecodingOptions(
            prompt=prompt,
            hotwords=hotwords,
            translate=translate,
            beam_size=beam_size,
            temperature=temperature,
            vad=vad,
            batch_size=batch_size,
            full_window=full_window,
        )
        recognizer = self.create_recognizer(language, options)
        return Transcription(recognizer, AudioStream(audio, sample_rate, audio_track))

    def live(
        self,
        language: LanguageRequest = None,
        *,
        sample_rate: int = SAMPLE_RATE,
        channels: int = 1,
        width: int = 2,
        pause: float = DEFAULT_PAUSE_SECONDS,
        partials: bool = True,
        prompt: str = DecodingOptions.prompt,
        hotwords: str | Sequence[str] = DecodingOptions.hotwords,
        translate: bool = DecodingOptions.translate,
        beam_size: int = DecodingOptions.beam_size,
        temperature: float | Sequence[float] = DecodingOptions.temperature,
        vad: bool = DecodingOptions.vad,
        batch_size: int = DecodingOptions.batch_size,
        full_window: bool = DecodingOptions.full_window,
    ) -> LiveStream:
        """Start streaming recognition of audio that arrives in chunks.

        Args:
            language: A language, or a list of candidates. By default, all of the artifact's.
            sample_rate: The rate of the chunks in Hz.
            channels: The number of interleaved channels.
            width: The bytes in one sample of PCM chunks.
            pause: The seconds without speech that end an utterance, from 0.2 to 5.
            partials: Whether to emit partial updates during an utterance.
            prompt, hotwords, translate, beam_size, temperature, vad, batch_size, full_window:
                The decoding options, as for `transcribe`.

        Returns:
            A stream to `feed` chunks to, and then to `finish`.

        Raises:
            InputError: If the audio format or an option is invalid, or the artifact does not
                support the language or translation.
        """
        pcm = PcmDecoder(sample_rate, width, channels)
        options = DecodingOptions(
            prompt=prompt,
            hotwords=hotwords,
            translate=translate,
            beam_size=beam_size,
            temperature=temperature,
            vad=vad,
            batch_size=batch_size,
            full_window=full_window,
        )
        recognizer = self.create_recognizer(language, options)
        return LiveStream(recognizer, pcm, pause_seconds=pause, emit_partials=partials)

    def create_recognizer(self, language: LanguageRequest, options: DecodingOptions) -> Recognizer:
        """Return the decoding state for one recording or stream.

        Raises:
            InputError: If the artifact does not support `language` or `options`.
        """
        require_task(options, self.manifest)
        prompt_tokens = build_prompt_tokens(options, self.manifest, self.vocabulary)
        requested = resolve_candidates(language, self.manifest.languages)
        return Recognizer(
            runner=ModelRunner(self.engine, self.manifest, options),
            vocabulary=self.vocabulary,
            prompt_tokens=prompt_tokens,
            candidates=requested or self.manifest.languages,
            language_detector=create_language_detector(self.manifest, requested),
        )
