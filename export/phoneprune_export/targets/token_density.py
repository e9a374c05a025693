"""The languages that sherpa-onnx supports, from measurements with Whisper's tokenizer.

`python -m benchmarks.token_density` writes the table and measures the speech rate.
"""

import csv
from dataclasses import dataclass
from pathlib import Path

DENSITY_TABLE = Path(__file__).parent / "data" / "token_density.csv"
TOKEN_CAP = 6  # sherpa-onnx's limit for each second of audio
# Tokens a second at a token ratio of 1: the mean of Common Voice's en, ja, ko and zh.
_BASE_TOKEN_RATE = 2.33
_NEAR_CAP_TOKEN_RATE = 4.5  # at this mean rate, 7% of the Chinese clips exceed the cap
_MAX_SPLIT_FRACTION = 0.01  # sherpa-onnx 1.x drops characters that span tokens
# Languages without a measured text take the values of one with nearly the same alphabet.
_SUBSTITUTES = {"as": "bn", "ba": "tt", "sd": "ps"}


@dataclass(frozen=True)
class TokenDensity:
    token_ratio: float  # relative to the token count of the same content in English
    split_fraction: float  # of the letters and marks, those whose bytes span tokens

    @property
    def token_rate(self) -> float:
        """The estimated mean tokens for each second of speech."""
        return _BASE_TOKEN_RATE * self.token_ratio


def list_unsupported_languages() -> tuple[str, ...]:
    """Return the languages whose mean token rate exceeds `TOKEN_CAP`, or that lose characters."""
    return tuple(
        code
        for code, density in read_densities().items()
        if density.token_rate > TOKEN_CAP or density.split_fraction > _MAX_SPLIT_FRACTION
    )


def list_near_cap_languages() -> tuple[str, ...]:
    """Return the languages in which fast speech is expected to exceed `TOKEN_CAP`."""
    densities = read_densities()
    return tuple(code for code in densities if densities[code].token_rate > _NEAR_CAP_TOKEN_RATE)


def read_densities() -> dict[str, TokenDensity]:
    """Return the token density of each language, by language code."""
    _header, *rows = csv.reader(DENSITY_TABLE.read_text("utf-8").splitlines())
    densities = {code: TokenDensity(float(ratio), float(split)) for code, ratio, split in rows}
    return densities | {code: densities[other] for code, other in _SUBSTITUTES.items()}
