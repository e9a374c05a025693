"""The teacher of distillation: the source model, or another Whisper with the same text tokens."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

import numpy as np
import torch
from torch import Tensor

from phoneprune_edge.calibration.data import SpeechByLanguage
from phoneprune_edge.calibration.examples import PseudoLabelledClip
from phoneprune_edge.calibration.statistics import CalibrationStatistics, open_statistics
from phoneprune_edge.calibration.tracing import run_forward
from phoneprune_edge.compression.config import PruningConfig
from phoneprune_edge.conversion.baseline import BaselineModel
from phoneprune_edge.conversion.source_model import SourceModel
from phoneprune_edge.model.hardware import create_calibration_model
from phoneprune_edge.model.whisper import ModelInput, Whisper
from phoneprune_export.arrays import IntArray
from phoneprune_export.checkpoint import Checkpoint
from phoneprune_export.transforms.padding_compression import PaddingCompression
from phoneprune_runtime.errors import InputError

_NO_TOKEN = -1
_NAMED_TOKENS = (
    "start",
    "end",
    "no_timestamps",
    "transcribe",
    "translate",
    "no_speech",
    "previous",
)


@dataclass(frozen=True)
class Teacher:
    """A model that takes and predicts the student's token ids."""

    model: Whisper
    padding_compression: PaddingCompression
    token_ids: IntArray  # the teacher's id of each of the student's tokens, or `_NO_TOKEN`
    pseudo_labels: dict[str, list[PseudoLabelledClip]]

    @classmethod
    def create(cls, statistics: CalibrationStatistics, student: Checkpoint) -> Self:
        """Load the model of `statistics`, and transcribe its speech unless that is cached."""
        token_ids = map_token_ids(student, statistics.checkpoint)
        student_ids = {int(token_id): index for index, token_id in enumerate(token_ids)}
        pseudo_labels = {
            language: [replace(c, tokens=[student_ids[token] for token in c.tokens]) for c in clips]
            for language, clips in statistics.compute_pseudo_labels().items()
        }
        model = create_calibration_model(statistics.checkpoint)
        return cls(model, statistics.padding_compression, token_ids, pseudo_labels)

    @torch.no_grad()
    def predict(self, batch: Sequence[ModelInput]) -> Tensor:
        """Return each next token's probabilities under teacher forcing."""
        inputs = [
            ModelInput(
                item.samples,
                self.token_ids[item.tokens].tolist(),
                item.padding_compression and self.padding_compression,
            )
            for item in batch
        ]
        logits, _ = run_forward(self.model, inputs)
        token_ids = torch.from_numpy(self.token_ids).to(logits.device)
        logits = logits[:, token_ids].masked_fill_(token_ids == _NO_TOKEN, -torch.inf)
        return logits.softmax(-1)


def prepare_teacher(
    config: PruningConfig, student: SourceModel, speech: SpeechByLanguage, scratch_directory: Path
) -> CalibrationStatistics | None:
    """Return the statistics of `config.teacher`, if any, with its transcripts of `speech`.

    Their cache is unlocked again on return, because the student's may be the same one.
    """
    if config.teacher is None:
        return None
    teacher, languages = SourceModel(config.teacher), list(speech)
    if missing := sorted(set(languages) - set(teacher.supported_languages)):
        raise InputError(f"the teacher {teacher.name} does not support {', '.join(missing)}")
    _require_compatible(student.load_checkpoint(languages), teacher.load_checkpoint(languages))
    directory = scratch_directory / "teacher"
    directory.mkdir()
    with open_statistics(BaselineModel(teacher, directory), speech) as statistics:
        statistics.compute_pseudo_labels()
    return statistics


def map_token_ids(student: Checkpoint, teacher: Checkpoint) -> IntArray:
    """Return the teacher's id of each of the student's tokens.

    Raises `InputError` if the student cannot write the teacher's text, or if they differ in task.
    """
    if student.vocabulary.serialized == teacher.vocabulary.serialized and (
        student.special_tokens == teacher.special_tokens
    ):
        return np.arange(student.dimensions.vocabulary_size)
    student_pieces = student.vocabulary.list_pieces()
    ids_by_piece = {piece: i for i, piece in enumerate(teacher.vocabulary.list_pieces()) if piece}
    token_ids = np.array([ids_by_piece.get(piece, _NO_TOKEN) for piece in student_pieces])
    own, other = student.special_tokens, teacher.special_tokens
    pairs = [(getattr(own, name), getattr(other, name)) for name in _NAMED_TOKENS]
    pairs += [(token_id, other.languages.get(code)) for code, token_id in own.languages.items()]
    if own.first_timestamp is not None and other.first_timestamp is not None:
        own_ids = range(own.first_timestamp, len(token_ids))
        other_ids = range(other.first_timestamp, teacher.dimensions.vocabulary_size)
        pairs += zip(own_ids, other_ids, strict=False)
    for own_id, other_id in pairs:
        if own_id is not None and other_id is not None and not student_pieces[own_id]:
            token_ids[own_id] = other_id
    has_same_task = all(
        token_ids[own.build_sot_sequence(code)].tolist() == other.build_sot_sequence(code)
        for code in student.languages
    )
    if not ids_by_piece.keys() <= set(student_pieces) or not has_same_task:
        raise InputError(
            f"the teacher {teacher.source} has other text tokens or another task than "
            f"{student.source}: both must be multilingual, or both English-only"
        )
    return token_ids


def _require_compatible(student: Checkpoint, teacher: Checkpoint) -> None:
    """Raise `InputError` unless `teacher` accepts every token sequence that `student` does."""
    map_token_ids(student, teacher)
    if student.special_tokens.first_timestamp and not teacher.special_tokens.first_timestamp:
        raise InputError(
            f"the teacher {teacher.source} has no timestamp tokens, but {student.source} has"
        )
    own_count, other_count = (c.dimensions.text_position_count for c in (student, teacher))
    if other_count < own_count:
        raise InputError(
            f"the teacher {teacher.source} has max_target_positions {other_count}, "
            f"but {student.source} has {own_count}"
        )
