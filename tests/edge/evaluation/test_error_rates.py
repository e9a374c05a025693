"""WER and CER, and their bootstrap intervals."""

import numpy as np
import pytest

from phoneprune_edge.evaluation.error_rates import ErrorCounts, count_errors


@pytest.mark.parametrize(
    ("language", "reference", "hypothesis", "edit_count", "length"),
    [
        ("en", "MISTER SMITH HAS TWENTY ONE COLOURS", "Mr. Smith has 21 colors.", 0, 5),
        ("en", "a b c", "a x c d", 2, 3),
        ("en", "a b c", "", 3, 3),
        ("en", "", "a b", 2, 0),
        ("ko", "백 모의 아들인가?", "백모의 아들인다", 1, 7),
        ("ja", "雪が、降る。", "雪か降る", 1, 4),
        ("de", "Guten Tag!", "guten tag", 0, 2),
    ],
)
def test_errors_are_counted_after_normalization(
    language, reference, hypothesis, edit_count, length
):
    counts = count_errors([reference], [hypothesis], language)
    assert (counts.edits.tolist(), counts.lengths.tolist()) == ([edit_count], [length])


def test_the_interval_has_the_binomial_width():
    rate = ErrorCounts(np.arange(400) % 2, np.ones(400, int)).compute_rate()
    assert (rate.value, rate.low, rate.high) == pytest.approx((0.5, 0.451, 0.549), abs=0.005)
