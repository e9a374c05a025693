"""The result of exporting a checkpoint to ONNX."""

from dataclasses import dataclass

from phoneprune_edge.results.record import Record


@dataclass(frozen=True)
class PaddingReport(Record):
    """The width of an artifact's padding compression."""

    margin: int  # encoder frames after the audio that are kept as they are
    groups: int  # representative positions that replace the remaining padding


@dataclass(frozen=True)
class Agreement(Record):
    """How closely the final graphs predict the float reference's tokens, under teacher forcing."""

    divergence: float  # mean next-token KL divergence in nats, with improbable tokens pooled
    same_tokens: float  # the fraction of positions with the same argmax
    new_loops: int  # clips that needed fallback decoding where the float reference did not


@dataclass(frozen=True)
class ExportReport(Record):
    """What was exported, and the outcome of its parity checks."""

    target: str
    size_bytes: int
    languages: list[str]
    fold: PaddingReport | None  # None if the encoder always takes the full window
    logit_error: float  # of the float graphs against torch, as a fraction of the logit range
    agreement: Agreement
    synthetic_speech: bool  # whether the checks used the clips that ship with the package
