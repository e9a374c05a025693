"""The result of forced alignment."""

from dataclasses import dataclass

from phoneprune_edge.results.record import Record


@dataclass(frozen=True)
class AlignmentReport(Record):
    """Which clips got a TextGrid."""

    aligned: dict[str, int]  # clip counts, by language
    transcribed: int  # aligned clips whose text came from the model
    read_by_letter: list[str]  # languages without G2P, whose letters serve as phones
    unaligned: list[str]  # clips without speech, or with more phones than frames
