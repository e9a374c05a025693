"""Error counts restricted to the target phones of a contrast table."""

from phoneprune_edge.evaluation.contrast_errors import count_contrast_errors
from phoneprune_edge.phonetics.contrasts import load_contrast_tables


def test_only_errors_on_target_phones_are_counted():
    references = ["the latter right"] * 3
    hypotheses = ["the latter write", "the ladder right", "a latter night"]
    counts = count_contrast_errors(references, hypotheses, "en", load_contrast_tables()["en"])
    assert counts.edits.tolist() == [0, 1, 0]
    assert counts.lengths.tolist() == [2, 2, 2]
