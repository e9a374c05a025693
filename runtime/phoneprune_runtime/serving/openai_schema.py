"""The request fields and response bodies of OpenAI's audio API."""

import math
import reprlib
import zlib
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from phoneprune_runtime.artifact.vocabulary import Vocabulary
from phoneprune_runtime.decoding.segments import Segment
from phoneprune_runtime.errors import InputError
from phoneprune_runtime.serving.forms import Form
from phoneprune_runtime.serving.request_errors import INVALID_REQUEST, RequestError
from phoneprune_runtime.serving.service import TranscriptionOptions
from phoneprune_runtime.transcriber import Transcript

Json = dict[str, Any]

JSON_FORMATS = ("json", "verbose_json")
_STREAM_FORMATS = (*JSON_FORMATS, "text")
_FORMATS = (*_STREAM_FORMATS, "srt", "vtt")


@dataclass(frozen=True)
class ResponseOptions:
    format: str
    is_translation: bool
    is_streamed: bool
    has_words: bool
    has_logprobs: bool


def parse_response_options(form: Form, is_translation: bool) -> ResponseOptions:
    response_format = form.get_value("response_format") or "json"
    granularities = form.get_values("timestamp_granularities")
    included = form.get_values("include")
    stream = form.get_value("stream").lower() or "false"
    _require_choices("response_format", [response_format], _FORMATS)
    _require_choices("timestamp_granularities", granularities, ("word", "segment"))
    _require_choices("include", included, ("logprobs",))
    _require_choices("stream", [stream], ("true", "false", "1", "0"))
    is_streamed = stream in ("true", "1")
    if "word" in granularities and response_format != "verbose_json":
        raise InputError(
            f"word timestamps need response_format verbose_json, got {response_format}"
        )
    if is_streamed and response_format not in _STREAM_FORMATS:
        raise InputError(
            f"stream needs one of the response formats {', '.join(_STREAM_FORMATS)}, "
            f"got response_format={response_format}"
        )
    if included and not is_streamed and response_format not in JSON_FORMATS:
        raise InputError(
            f"logprobs need stream, or response_format {' or '.join(JSON_FORMATS)}, "
            f"got {response_format}"
        )
    return ResponseOptions(
        format=response_format,
        is_translation=is_translation,
        is_streamed=is_streamed,
        has_words="word" in granularities,
        has_logprobs=bool(included),
    )


def parse_transcription_options(form: Form, is_translation: bool) -> TranscriptionOptions:
    """Return the options that the request sets. An empty field or a temperature of 0 sets none."""
    languages, candidates = form.get_values("language"), form.get_values("languages")
    if languages and candidates:
        raise InputError("send either `language` or `languages[]`, not both")
    options: TranscriptionOptions = {}
    if is_translation:
        options["translate"] = True
    if languages or candidates:
        options["language"] = languages or candidates
    if prompt := form.get_value("prompt"):
        options["prompt"] = prompt
    if hotwords := form.get_values("hotwords", "keywords"):
        options["hotwords"] = hotwords
    if temperature := _parse_temperature(form.get_value("temperature")):
        options["temperature"] = temperature
    return options


def build_error(request_error: RequestError) -> Json:
    if request_error.status >= 500:
        error_type = "server_error"
    else:
        error_type = "rate_limit_error" if request_error.status == 429 else "invalid_request_error"
    code = None if request_error.code == INVALID_REQUEST else request_error.code
    return {
        "error": {"message": str(request_error), "type": error_type, "param": None, "code": code}
    }


def build_response(
    transcript: Transcript, options: ResponseOptions, vocabulary: Vocabulary
) -> Json:
    usage = {"type": "duration", "seconds": math.ceil(transcript.duration)}
    return _build_result(transcript, options, vocabulary) | {"usage": usage}


def build_delta_event(
    segment: Segment, is_first: bool, options: ResponseOptions, vocabulary: Vocabulary
) -> Json:
    delta = segment.text.lstrip() if is_first else segment.text
    event: Json = {"type": "transcript.text.delta", "delta": delta}
    if options.has_logprobs:
        event["logprobs"] = _build_logprobs([segment], vocabulary)
    return event


def build_done_event(
    transcript: Transcript, options: ResponseOptions, vocabulary: Vocabulary
) -> Json:
    """Build the last event. It omits `usage`, which its schema allows only in billed tokens."""
    return {"type": "transcript.text.done"} | _build_result(transcript, options, vocabulary)


def _parse_temperature(text: str) -> float:
    try:
        return float(text or 0)
    except ValueError as error:
        raise InputError(
            f"temperature must be a number from 0 to 1, got {reprlib.repr(text)}"
        ) from error


def _require_choices(name: str, values: Iterable[str], choices: tuple[str, ...]) -> None:
    for value in values:
        if value not in choices:
            raise InputError(
                f"{name} must be one of [{', '.join(choices)}], got {reprlib.repr(value)}"
            )


def _build_result(transcript: Transcript, options: ResponseOptions, vocabulary: Vocabulary) -> Json:
    codes = dict.fromkeys(segment.language for segment in transcript.segments)
    result: Json = {"text": transcript.text}
    if not options.is_translation:
        result["languages"] = [{"code": code} for code in codes]
    if options.has_logprobs:
        result["logprobs"] = _build_logprobs(transcript.segments, vocabulary)
    if options.format == "verbose_json":
        result |= {
            "language": "english" if options.is_translation else transcript.language or "",
            "duration": transcript.duration,
            "segments": [
                _build_segment(index, segment) for index, segment in enumerate(transcript.segments)
            ],
        }
    if options.has_words:
        result["words"] = [
            {
                "word": word.text.strip(),
                "start": word.start,
                "end": word.end,
                "probability": word.confidence,
            }
            for word in transcript.words
        ]
    if transcript.warnings:
        result["warnings"] = transcript.warnings
    return result


def _build_segment(index: int, segment: Segment) -> Json:
    encoded = segment.text.encode()
    return {
        "id": index,
        "seek": round(100 * segment.start),
        "start": segment.start,
        "end": segment.end,
        "text": segment.text,
        "tokens": segment.tokens,
        "temperature": segment.temperature,
        "avg_logprob": math.log(max(segment.confidence, 1e-3)),
        "compression_ratio": len(encoded) / len(zlib.compress(encoded)),
        "no_speech_prob": segment.no_speech,
        "language": segment.language,
        "language_probability": segment.language_probability,
    }


def _build_logprobs(segments: Iterable[Segment], vocabulary: Vocabulary) -> list[Json]:
    """Describe each token. One that is part of a character has U+FFFD as its text."""
    entries = []
    for segment in segments:
        for token, logprob in zip(segment.tokens, segment.token_logprobs, strict=True):
            token_bytes = vocabulary.get_piece(token)
            text = token_bytes.decode(errors="replace")
            entries.append({"token": text, "bytes": list(token_bytes), "logprob": logprob})
    return entries
