"""Mapping token ids between a student and a teacher with another vocabulary."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from phoneprune_edge import InputError
from phoneprune_edge.compression.teacher import Teacher, map_token_ids
from phoneprune_edge.model.whisper import ModelInput, Whisper
from phoneprune_export.weight_names import EMBEDDING
from phoneprune_runtime.artifact.vocabulary import Vocabulary


def add_languages(checkpoint, count):
    """Return the same model with `count` more language tokens, which shift every later id."""
    special_tokens = checkpoint.special_tokens
    first_id = max(special_tokens.languages.values()) + 1
    shifted_ids = {
        name: token_id + count
        for name, token_id in vars(special_tokens).items()
        if isinstance(token_id, int) and token_id >= first_id
    }
    new_ids = range(first_id, first_id + count)
    languages = special_tokens.languages | {f"language-{index}": index for index in new_ids}
    pieces = checkpoint.vocabulary.list_pieces()
    pieces[first_id:first_id] = [b""] * count
    table = np.insert(checkpoint.weights[EMBEDDING], [first_id] * count, 1, axis=0)
    return replace(
        checkpoint,
        weights=checkpoint.weights | {EMBEDDING: table},
        vocabulary=Vocabulary.from_pieces(pieces),
        special_tokens=replace(special_tokens, **shifted_ids, languages=languages),
    )


def make_english_only(checkpoint):
    special_tokens = replace(
        checkpoint.special_tokens, transcribe=None, translate=None, languages={}
    )
    return replace(checkpoint, special_tokens=special_tokens, languages=["en"])


def replace_piece(checkpoint, token_id, piece):
    pieces = checkpoint.vocabulary.list_pieces()
    pieces[token_id] = piece
    return replace(checkpoint, vocabulary=Vocabulary.from_pieces(pieces))


def test_identical_vocabularies_keep_their_ids(checkpoint):
    expected = list(range(checkpoint.dimensions.vocabulary_size))
    assert map_token_ids(checkpoint, checkpoint).tolist() == expected


def test_ids_are_mapped_between_99_and_100_languages(checkpoint):
    smaller = add_languages(checkpoint, 96)
    larger = add_languages(smaller, 1)
    assert [len(model.special_tokens.languages) for model in (smaller, larger)] == [99, 100]
    new_id = max(larger.special_tokens.languages.values())
    smaller_ids = np.arange(smaller.dimensions.vocabulary_size)
    np.testing.assert_array_equal(
        map_token_ids(smaller, larger), smaller_ids + (smaller_ids >= new_id)
    )
    np.testing.assert_array_equal(
        map_token_ids(larger, smaller), np.insert(smaller_ids, new_id, -1)
    )


def test_english_only_and_multilingual_models_are_incompatible(checkpoint):
    multilingual, english_only = (
        replace(checkpoint, languages=["en"]),
        make_english_only(checkpoint),
    )
    for student, teacher in ((multilingual, english_only), (english_only, multilingual)):
        with pytest.raises(InputError, match="both must be multilingual, or both English-only"):
            map_token_ids(student, teacher)


def test_a_teacher_with_other_text_tokens_is_incompatible(checkpoint):
    with pytest.raises(InputError, match=r"the teacher .* has other text tokens"):
        map_token_ids(checkpoint, replace_piece(checkpoint, 65, b"other"))


def test_a_teacher_takes_and_predicts_the_students_ids(statistics, samples):
    student, padding_compression = statistics.checkpoint, statistics.padding_compression
    teacher = Teacher.create(replace(statistics, checkpoint=add_languages(student, 1)), student)
    special_tokens = student.special_tokens
    tokens = [*special_tokens.build_sot_sequence("en"), special_tokens.first_timestamp + 5, 65, 66]
    expected = Whisper(student).compute_logits(samples, tokens, padding_compression).softmax(-1)
    actual = teacher.predict([ModelInput(samples, tokens, padding_compression)])
    torch.testing.assert_close(actual.float().cpu(), expected, atol=0, rtol=0.1)  # it may be BF16
