"""Select a container's audio track, and read its start time and declared duration."""

import re
from numbers import Integral
from typing import Any

import av

from phoneprune_runtime.errors import InputError

# These declare a duration for each track. Others may report that of the longest track.
PER_TRACK_DURATION_FORMATS = ("mov", "avi")
_DURATION_TAG = re.compile(r"(\d{1,9}):(\d\d):(\d\d(?:\.\d+)?)")


def select_track(container: Any, index: object, source_name: str) -> Any:
    """Return audio stream `index`, or with None the default one, or else the first."""
    if not (streams := container.streams.audio):
        raise InputError(f"{source_name} has no audio track")
    if index is None:
        stream = max(streams, key=lambda stream: (bool(stream.codec_context), _is_default(stream)))
    else:
        if isinstance(index, Integral) and not isinstance(index, bool):
            index = int(index)  # a NumPy integer's repr would name its type
        if type(index) is not int or not 0 <= index < len(streams):
            raise InputError(
                f"audio_track must be the integer index of an audio track, got {index!r}: "
                f"{source_name} has {_describe_tracks(streams)}"
            )
        stream = streams[index]
    if not stream.codec_context:
        raise InputError(
            f"{source_name} cannot be read as audio: no decoder for the track. "
            f"It has {_describe_tracks(streams)}"
        )
    return stream


def get_start_seconds(container: Any, stream: Any) -> float | None:
    """Return the timestamp that a player shows as 0: the earliest in the track's program."""
    for program in container.programs:  # each MPEG-TS program has its own clock
        if any(member.index == stream.index for member in program.streams):
            starts = [
                float(member.start_time * member.time_base)
                for member in program.streams
                if member.type in ("audio", "video") and member.start_time is not None
            ]
            return min(starts, default=None)
    return None if container.start_time is None else container.start_time / av.time_base


def get_declared_end(container: Any, stream: Any) -> float | None:
    """Return the timestamp at which the header declares the track to end, never an estimate."""
    format_name = get_format_name(container)
    # FFmpeg derives an Ogg duration from the last page, so it cannot reveal truncation.
    if container.duration_estimation_method != "stream" or format_name == "ogg":
        return None
    if format_name == "avi":  # FFmpeg scales `duration` down to the size of a truncated file
        return float(stream.frames * stream.time_base)
    if stream.duration is not None:
        start = 0 if format_name == "asf" else stream.start_time or 0
        return float((start + stream.duration) * stream.time_base)
    if container.duration is None:
        return None
    end = container.duration / av.time_base
    if match := _DURATION_TAG.fullmatch(stream.metadata.get("DURATION", "")):
        hours, minutes, seconds = match.groups()
        end = min(end, int(hours) * 3600 + int(minutes) * 60 + float(seconds))
    return float(end)


def get_format_name(container: Any) -> str:
    return str(container.format.name).partition(",")[0]


def _is_default(stream: Any) -> bool:
    return bool(stream.disposition & av.stream.Disposition.default)


def _describe_tracks(streams: Any) -> str:
    descriptions = []
    for index, stream in enumerate(streams):
        codec = stream.codec_context
        properties = [f"{codec.name}, {codec.layout.name}" if codec else "unsupported codec"]
        if stream.language:
            properties.append(stream.language)
        if _is_default(stream):
            properties.append("default")
        descriptions.append(f"{index} ({', '.join(properties)})")
    noun = "tracks" if len(streams) > 1 else "track"
    return f"{noun} {', '.join(descriptions)}"
