from dataclasses import replace
from itertools import combinations

import pytest

from benchmarks.candidates import Identity
from benchmarks.pareto_plot import PlotPoint, draw_figure, merge_results
from benchmarks.results import Result, read_results, write_results
from phoneprune_runtime import InputError

_IDENTITY = Identity("ours", "whisper-base", "balanced")
_TIMED = Result(_IDENTITY, "en-clean", 8, 2**20, error_percent=50, latency_ms=100)
_SCORED = replace(_TIMED, clip_count=300, error_percent=4, latency_ms=None)


def test_errors_come_from_the_run_with_most_clips(tmp_path):
    path = tmp_path / "results.json"
    write_results([_SCORED, _TIMED, replace(_SCORED, set_name="en-other", error_percent=8)], path)
    results = read_results([path])
    assert merge_results(results, [_TIMED]) == [PlotPoint(_IDENTITY, 1, 100, 4)]
    assert merge_results(results, [_TIMED], ["en-clean", "en-other"])[0].error_percent == 6


@pytest.mark.parametrize(
    ("latency_results", "message"),
    [
        ([_SCORED], "no latency"),
        ([_TIMED, _TIMED], "several latencies"),
        ([replace(_TIMED, set_name="ko")], "no error rate .* on ko"),
    ],
)
def test_inconsistent_results_are_rejected(latency_results, message):
    with pytest.raises(InputError, match=message):
        merge_results([_SCORED], latency_results)


def test_labels_of_adjacent_points_do_not_overlap():
    points = [
        PlotPoint(replace(_IDENTITY, variant=f"variant {index}"), 50 + index, 100 + index, 5)
        for index in range(5)
    ]
    points.append(PlotPoint(Identity("whisper.cpp", "whisper-small", "q8_0"), 250, 3000, 3))
    for axes in draw_figure(points, "title").axes:
        boxes = [label.get_window_extent() for label in axes.texts if label.get_text()]
        assert len(boxes) == len(points)
        assert not any(first.overlaps(second) for first, second in combinations(boxes, 2))
