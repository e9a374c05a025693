"""Report undecodable audio as warnings, merging nearby regions and limiting the line count."""

from dataclasses import dataclass

MAX_WARNINGS = 20  # then one summary line, and one for a truncated file
_MERGE_SECONDS = 2
_MIN_REPORTED_SECONDS = 0.05


@dataclass(frozen=True)
class _Region:
    start_seconds: float
    end_seconds: float
    lost_seconds: float
    byte_count: int
    merged_count: int = 1

    def merge(self, later: "_Region") -> "_Region":
        return _Region(
            start_seconds=self.start_seconds,
            end_seconds=max(self.end_seconds, later.end_seconds),
            lost_seconds=self.lost_seconds + later.lost_seconds,
            byte_count=self.byte_count + later.byte_count,
            merged_count=self.merged_count + later.merged_count,
        )


class LossLog:
    """Append lines to `warnings`. A region is buffered until no later one can merge with it."""

    def __init__(self, source_name: str, warnings: list[str]) -> None:
        self._source_name, self._warnings = source_name, warnings
        self._pending_region: _Region | None = None

    def add_warning(self, message: str) -> None:
        self.flush()
        if len(self._warnings) < MAX_WARNINGS + 2:
            self._warnings.append(f"{self._source_name}: {message}")

    def add_damage(self, position_seconds: float, lost_seconds: float, byte_count: int = 0) -> None:
        """Record `byte_count` undecodable bytes, replaced with `lost_seconds` of silence."""
        self.advance_to(position_seconds)
        end_seconds = position_seconds + lost_seconds
        region = _Region(position_seconds, end_seconds, lost_seconds, byte_count)
        if self._pending_region:
            region = self._pending_region.merge(region)
        self._pending_region = region

    def advance_to(self, position_seconds: float) -> None:
        """Report the pending region if `position_seconds` is too far past it to merge."""
        region = self._pending_region
        is_complete = region and position_seconds > region.end_seconds + _MERGE_SECONDS
        if is_complete and len(self._warnings) < MAX_WARNINGS:
            self.flush()

    def flush(self) -> None:
        """Report the pending region, if any."""
        region, self._pending_region = self._pending_region, None
        if not region:
            return
        time_range = f"from {region.start_seconds:.2f} s to {region.end_seconds:.2f} s"
        if region.merged_count > 1:
            loss = f"{region.lost_seconds:.2f} s of audio lost"
            self.add_warning(f"skipped {region.merged_count} damaged regions {time_range} ({loss})")
        elif region.lost_seconds >= _MIN_REPORTED_SECONDS or not region.byte_count:
            self.add_warning(
                f"skipped damaged audio {time_range} ({region.lost_seconds:.2f} s lost)"
            )
        else:
            self.add_warning(
                f"skipped {region.byte_count} undecodable bytes at {region.start_seconds:.2f} s"
            )
