"""Whisper's byte-level BPE tokenizer, and the ids of its special tokens."""

import re
import zlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

# Pre-tokenization: no token spans two matches. Their length is bounded, since BPE takes time
# quadratic in it.
_PRETOKENIZER = re.compile(
    r"'(?:[stmd]|re|ve|ll)| ?[^\W\d_]{1,200}| ?\d{1,200}| ?(?:[^\s\w]|_){1,200}|\s{1,200}(?!\S)|\s"
)
_COUNT_BYTES = 4
_LENGTH_DTYPE = "<u2"


@dataclass(frozen=True)
class SpecialTokens:
    """Token ids, or None for a token that the vocabulary lacks. The field names are stored keys."""

    start: int  # <|startoftranscript|>, or SOT
    end: int  # <|endoftext|>, or EOT
    no_timestamps: int
    transcribe: int | None  # English-only models take neither a language nor a task
    translate: int | None
    no_speech: int | None
    previous: int | None  # <|startofprev|>, which precedes a prompt
    first_timestamp: int | None
    languages: dict[str, int]

    @property
    def always_translates(self) -> bool:
        """Whether the source's configured task is translation, so both tasks have one token."""
        return self.translate is not None and self.transcribe == self.translate

    def build_sot_sequence(self, language: str, translate: bool = False) -> list[int]:
        """Return the SOT sequence: SOT, the language, the task and <|notimestamps|>."""
        task = self.translate if translate else self.transcribe
        if task is None:
            return [self.start, self.no_timestamps]
        return [self.start, self.languages[language], task, self.no_timestamps]


class BpeResult(NamedTuple):
    pieces: list[bytes]  # the word's final tokens
    merged_tokens: list[int]  # the token that each merge produced, including intermediate ones


class Vocabulary:
    """The bytes, or piece, of each token. Special tokens have empty pieces.

    `serialized` is a zlib stream of a 32-bit token count, a 16-bit length for each token, and the
    concatenated pieces.
    """

    def __init__(self, serialized: bytes) -> None:
        self.serialized = serialized
        self._table = zlib.decompress(serialized)
        token_count = int.from_bytes(self._table[:_COUNT_BYTES], "little")
        lengths = np.frombuffer(self._table, _LENGTH_DTYPE, token_count, offset=_COUNT_BYTES)
        # Offsets into one table, because 50,000 separate strings would take 3 MB more.
        self._offsets = np.append(0, lengths.cumsum(dtype=np.int64)) + _COUNT_BYTES + lengths.nbytes

    @classmethod
    def from_pieces(cls, pieces: Sequence[bytes]) -> Self:
        """Return the vocabulary in which token `i` is `pieces[i]`."""
        lengths = np.array([len(piece) for piece in pieces], _LENGTH_DTYPE)
        header = len(pieces).to_bytes(_COUNT_BYTES, "little") + lengths.tobytes()
        return cls(zlib.compress(header + b"".join(pieces), level=9))

    def list_pieces(self) -> list[bytes]:
        return [self._table[start:end] for start, end in pairwise(self._offsets.tolist())]

    def get_piece(self, token: int) -> bytes:
        return self._table[self._offsets[token] : self._offsets[token + 1]]

    def get_text_mask(self) -> NDArray[np.bool_]:
        """Return, for each token, whether it is a text token and not a special one."""
        return np.diff(self._offsets) > 0

    def text(self, tokens: Iterable[int]) -> str:
        """Decode token ids to text.

        Args:
            tokens: Ids in this vocabulary.

        Returns:
            The text, without special tokens, invalid UTF-8 and surrounding whitespace.
        """
        # Bytes are joined first, because one Hangul syllable or kanji can span several tokens.
        return b"".join(map(self.get_piece, tokens)).decode("utf-8", errors="ignore").strip()

    def encode(self, text: str) -> list[int]:
        """Encode text as token ids.

        Args:
            text: Any text, since vocabulary trimming keeps every single-byte token.

        Returns:
            Ids in this vocabulary.
        """
        tokens = []
        for word in _PRETOKENIZER.findall(text):
            pieces = self.apply_bpe(word.encode(errors="replace")).pieces
            tokens += [self._token_ids[piece] for piece in pieces]
        return tokens

    def apply_bpe(self, word: bytes) -> BpeResult:
        """Run byte-pair encoding on `word`. The merge that gives the lowest token id goes first."""
        token_ids = self._token_ids
        pieces = [word[index : index + 1] for index in range(len(word))]
        merged_tokens: list[int] = []
        while True:
            merges = [
                (token_ids[left + right], index)
                for index, (left, right) in enumerate(pairwise(pieces))
                if left + right in token_ids
            ]
            if not merges:
                return BpeResult(pieces, merged_tokens)
            token, index = min(merges)
            pieces[index : index + 2] = [pieces[index] + pieces[index + 1]]
            merged_tokens.append(token)

    @cached_property
    def _token_ids(self) -> dict[bytes, int]:
        """The lowest id of each piece."""
        return {piece: token for token, piece in reversed(list(enumerate(self.list_pieces())))}
