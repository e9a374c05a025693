"""Manners of articulation: broad phone classes that initialize and regularize the aligner's HMM."""

from dataclasses import dataclass
from functools import cache

import numpy as np
from anyascii import anyascii
from numpy.typing import NDArray


@dataclass(frozen=True)
class _MannerPrior:
    low_band_energy: float  # on the scale of `Features.band_energies`
    high_band_energy: float
    phone_prefixes: str  # ARPAbet and IPA, separated by spaces


SILENCE = "silence"
_PRIORS = {
    "sibilant": _MannerPrior(0.35, 0.85, "s z ch jh ts tʃ tɕ dʒ dʑ dz ʃ ʒ ɕ ʑ ç"),
    "weak fricative": _MannerPrior(0.35, 0.4, "f th h x θ ɸ"),
    "voiceless stop": _MannerPrior(0.35, 0.35, "p t k c q ʈ ʔ"),
    "voiced stop": _MannerPrior(0.55, 0.35, "b d g v ɡ ɟ ð"),
    "sonorant": _MannerPrior(0.8, 0.35, "m n l r w y j ŋ ɲ ɴ ɾ ɭ ɹ ɥ ɰ"),
    "vowel": _MannerPrior(0.95, 0.55, "a e i o u ɐ ɛ ʌ ɨ ɯ ə"),
    SILENCE: _MannerPrior(0.1, 0.1, ""),
}
MANNERS = list(_PRIORS)
_DEVOICED_VOWELS = ("i̥", "ɯ̥")
_ENERGY_STANDARD_DEVIATION = 0.2


@cache
def classify_manner(phone: str) -> str:
    """Return the first manner with a prefix of `phone`, or else of its ASCII transliteration."""
    if phone in _DEVOICED_VOWELS:
        return "weak fricative"
    for spelling in (phone.lower(), anyascii(phone).lower()):
        for manner, prior in _PRIORS.items():
            if spelling.startswith(tuple(prior.phone_prefixes.split())):
                return manner
    return "sonorant"


def compute_manner_log_likelihoods(band_energies: NDArray[np.float64]) -> NDArray[np.float64]:
    """Return (manners, frames) log likelihoods under fixed Gaussians, which need no training."""
    means = np.array([(p.low_band_energy, p.high_band_energy) for p in _PRIORS.values()])
    squared_distances = np.square(band_energies - means[:, None]).sum(-1)
    return -squared_distances / (2 * _ENERGY_STANDARD_DEVIATION**2)
