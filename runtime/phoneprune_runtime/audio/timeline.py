"""Align decoded frames to the container's timeline, by inserting silence at gaps."""

from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from phoneprune_runtime.audio.losses import LossLog

MAX_SILENCE_SECONDS = 4 * 3600  # for all the gaps of one recording
_EXCESS_GAP_SECONDS = 2  # replaces the first gap above the limit, to keep utterances apart
JITTER_SECONDS = 0.2  # also above any codec's encoder delay
MIN_LOSS_SECONDS = 0.015  # a shorter gap next to damage is timestamp rounding
_LOOKAHEAD_SECONDS = 16  # covers an Ogg page and a Matroska cluster
_LOOKAHEAD_FRAMES = 1000


@dataclass(frozen=True)
class Damage:
    """Evidence of lost data before a frame."""

    byte_count: int = 0  # rejected by the demuxer or decoder; with 0, only a gap confirms a loss
    estimated_seconds: float = 0  # for a stream without timestamps
    # After a lost Ogg page, FFmpeg's timestamps may jump only at the end of the next page.
    is_gap_delayed: bool = False


@dataclass(slots=True)  # not frozen, which would triple the cost of each frame
class TimedFrame:
    frame: Any  # av.AudioFrame
    start_seconds: float | None  # from the container's start
    duration_seconds: float
    damage: Damage | None


class Timeline:
    """The output clock. No frame is dropped: after a backward jump, timestamps are rebased."""

    def __init__(self, losses: LossLog) -> None:
        self.position_seconds = 0.0  # the duration of the output so far
        self._losses = losses
        self._silence_seconds = 0.0
        self._is_limit_reported = False

    def align_frames(self, timed_frames: Iterable[TimedFrame]) -> Iterator[Any]:
        """Yield the frames of one container, and before a gap its duration as a float."""
        frames = iter(timed_frames)
        lookahead: deque[TimedFrame] = deque()
        offset = self.position_seconds  # added to a timestamp, it gives a position
        is_first = True
        while timed_frame := lookahead.popleft() if lookahead else next(frames, None):
            timestamp, damage = timed_frame.start_seconds, timed_frame.damage
            gap = 0.0 if timestamp is None else timestamp + offset - self.position_seconds
            if damage or abs(gap) > JITTER_SECONDS:
                if timestamp is not None:
                    _fill_lookahead(lookahead, frames)
                    shift = offset - self.position_seconds - timed_frame.duration_seconds
                    gap = _confirm_gap(gap, shift, lookahead, damage)
                elif damage:
                    gap = damage.estimated_seconds
                silence_seconds = self._limit_silence(gap) if gap >= MIN_LOSS_SECONDS else 0.0
                if damage and (damage.byte_count or silence_seconds):
                    self._losses.add_damage(
                        self.position_seconds, silence_seconds, damage.byte_count
                    )
                if timestamp is not None:
                    offset += silence_seconds - gap
                if silence_seconds:
                    self.position_seconds += silence_seconds
                    yield silence_seconds
            elif is_first:
                offset -= gap
            self.position_seconds += timed_frame.duration_seconds
            is_first = False
            yield timed_frame.frame

    def _limit_silence(self, gap: float) -> float:
        """Return the seconds of silence to insert for `gap`, within `MAX_SILENCE_SECONDS`."""
        if self._silence_seconds + gap <= MAX_SILENCE_SECONDS:
            self._silence_seconds += gap
            return gap
        if self._is_limit_reported:
            return 0.0
        self._is_limit_reported = True
        self._losses.add_warning(
            f"a gap of {gap:.2f} s at {self.position_seconds:.2f} s exceeds the limit of "
            f"{MAX_SILENCE_SECONDS} s for all gaps, so later times are earlier than the container's"
        )
        return float(min(gap, _EXCESS_GAP_SECONDS))


def _fill_lookahead(lookahead: deque[TimedFrame], frames: Iterator[TimedFrame]) -> None:
    buffered_seconds = sum(later_frame.duration_seconds for later_frame in lookahead)
    while buffered_seconds < _LOOKAHEAD_SECONDS and len(lookahead) < _LOOKAHEAD_FRAMES:
        if not (later_frame := next(frames, None)):
            return
        lookahead.append(later_frame)
        buffered_seconds += later_frame.duration_seconds


def _confirm_gap(
    gap: float, shift: float, lookahead: Iterable[TimedFrame], damage: Damage | None
) -> float:
    """Return the gap in seconds that the frames in `lookahead` agree with.

    The gap of the first of them is its timestamp plus `shift`.
    """
    is_jump = abs(gap) > JITTER_SECONDS
    is_delayed = damage is not None and damage.is_gap_delayed and not is_jump
    if not (is_jump or is_delayed):
        return gap
    for later_frame in lookahead:
        if later_frame.start_seconds is not None:
            later_gap = later_frame.start_seconds + shift
            if is_jump and abs(later_gap) <= min(JITTER_SECONDS, abs(gap) / 2):
                return 0.0  # the timestamps return, so this one is an outlier
            if is_delayed and later_gap - gap > JITTER_SECONDS / 4:
                return later_gap
        shift -= later_frame.duration_seconds
    return gap
