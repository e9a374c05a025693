"""Plot error rate against size and against latency, from the files that `--save` wrote.

Error rates need many clips and latencies need few, so they may come from separate runs. The plot
has a point for each candidate in the --latency files.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import astuple, dataclass
from itertools import cycle, product
from pathlib import Path
from statistics import fmean

import click
from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.text import Annotation
from matplotlib.ticker import NullFormatter, ScalarFormatter
from matplotlib.transforms import Bbox

from benchmarks.candidates import ARTIFACT_SERIES, Identity
from benchmarks.command import run_benchmark
from benchmarks.results import Result, read_results
from phoneprune_runtime import InputError

_MARKERS = "osD^vP"
_X_TICKS = (20, 30, 50, 100, 200, 300, 500, 1000, 2000, 5000, 10_000, 20_000)
_MARKER_RADIUS_PIXELS = 5
_LABEL_PADDING_PIXELS = 1.5
# Positions of a label, in order of preference. Beyond the first distance it has a leader line.
_LABEL_DISTANCES_POINTS = (5, 14, 24, 36)
_LABEL_DIRECTIONS = ((1, 1), (-1, -1), (1, -1), (-1, 1), (1, 0), (-1, 0), (0, 1), (0, -1))
_HORIZONTAL_ALIGNMENTS = {1: "left", 0: "center", -1: "right"}
_VERTICAL_ALIGNMENTS = {1: "bottom", 0: "center", -1: "top"}


@dataclass(frozen=True)
class PlotPoint:
    identity: Identity
    size_mebibytes: float
    latency_ms: float
    error_percent: float


@click.command(help=__doc__)
@click.argument("output_path", metavar="OUTPUT", type=Path)
@click.option(
    "--errors",
    "error_paths",
    type=Path,
    multiple=True,
    required=True,
    help="Results of benchmarks.accuracy or benchmarks.compare.",
)
@click.option(
    "--latency",
    "latency_paths",
    type=Path,
    multiple=True,
    required=True,
    help="Results of benchmarks.compare.",
)
@click.option(
    "--set",
    "set_names",
    multiple=True,
    help="Average the error rates of these sets.  [default: the sets of --latency]",
)
@click.option("--title")
def main(
    output_path: Path,
    error_paths: tuple[Path, ...],
    latency_paths: tuple[Path, ...],
    set_names: tuple[str, ...],
    title: str | None,
) -> None:
    latency_results = read_results(latency_paths)
    points = merge_results(read_results(error_paths), latency_results, set_names)
    latency_sets = _list_set_names(latency_results)
    title = title or (
        f"Error rate on {', '.join(set_names or latency_sets)}; "
        f"latency on {', '.join(latency_sets)}"
    )
    write_pareto_plot(points, title, output_path)


def merge_results(
    error_results: Sequence[Result],
    latency_results: Sequence[Result],
    set_names: Sequence[str] = (),
) -> list[PlotPoint]:
    """Return a point for each of `latency_results`, with its mean error rate over `set_names`.

    If several of `error_results` have the same candidate and set, that with most clips is used.
    """
    set_names = set_names or _list_set_names(latency_results)
    error_percents = {
        (result.identity, result.set_name): result.error_percent
        for result in sorted(error_results, key=lambda result: result.clip_count)
    }
    points: dict[Identity, PlotPoint] = {}
    for result in latency_results:
        identity, name = result.identity, ", ".join(astuple(result.identity))
        if result.latency_ms is None:
            raise InputError(f"no latency for {name}: --latency takes benchmarks.compare's results")
        if identity in points:
            raise InputError(f"several latencies for {name}: each candidate must have one")
        if missing_sets := [key for key in set_names if (identity, key) not in error_percents]:
            raise InputError(f"no error rate for {name} on {', '.join(missing_sets)}")
        error_percent = fmean(error_percents[identity, set_name] for set_name in set_names)
        size_mebibytes = result.size_bytes / 2**20
        points[identity] = PlotPoint(identity, size_mebibytes, result.latency_ms, error_percent)
    return list(points.values())


def _list_set_names(results: Sequence[Result]) -> list[str]:
    return sorted({result.set_name for result in results})


def write_pareto_plot(points: Sequence[PlotPoint], title: str, path: Path) -> None:
    with rc_context({"svg.hashsalt": "frontier", "svg.fonttype": "none"}):  # reproducible IDs
        draw_figure(points, title).savefig(path, metadata={"Date": None})


def draw_figure(points: Sequence[PlotPoint], title: str) -> Figure:
    """Return both panels. A point's color shows its runtime, and its marker shows its model."""
    series_names = sorted(
        {point.identity.series for point in points},
        key=lambda series: (not series.startswith(ARTIFACT_SERIES), series.lower()),
    )
    colors = {series: f"C{index}" for index, series in enumerate(series_names)}
    markers = dict(zip(dict.fromkeys(point.identity.model for point in points), cycle(_MARKERS)))
    figure = Figure((12, 6), layout="constrained")
    FigureCanvasAgg(figure)
    size_axes, latency_axes = figure.subplots(1, 2, sharey=True)
    panels: list[tuple[Axes, str, Callable[[PlotPoint], float]]] = [
        (size_axes, "size (MiB)", lambda point: point.size_mebibytes),
        (latency_axes, "mean latency (ms)", lambda point: point.latency_ms),
    ]
    for axes, x_label, get_x in panels:
        _draw_lines(axes, points, get_x, colors, markers)
        _configure_axes(axes, x_label)
    size_axes.set_ylabel("error rate (%)")
    handles = [Line2D([], [], color=color, lw=4, label=name) for name, color in colors.items()]
    handles += [
        Line2D([], [], color="0.3", marker=marker, linestyle="", label=model)
        for model, marker in markers.items()
    ]
    figure.legend(handles=handles, loc="outside lower center", ncols=5)
    figure.suptitle(title)
    figure.draw_without_rendering()  # labels are positioned in the final layout's pixels
    figure.set_layout_engine("none")
    for axes, _, get_x in panels:
        _draw_labels(axes, points, get_x, colors)
    return figure


def _draw_lines(
    axes: Axes,
    points: Sequence[PlotPoint],
    get_x: Callable[[PlotPoint], float],
    colors: dict[str, str],
    markers: dict[str, str],
) -> None:
    lines = defaultdict(list)
    for point in sorted(points, key=get_x):
        lines[point.identity.series, point.identity.model].append(point)
    for (series, model), line_points in lines.items():
        axes.plot(
            [get_x(point) for point in line_points],
            [point.error_percent for point in line_points],
            color=colors[series],
            marker=markers[model],
            linestyle="-" if series == ARTIFACT_SERIES else ":",
        )


def _configure_axes(axes: Axes, x_label: str) -> None:
    axes.set(xscale="log", xlabel=x_label)
    axes.margins(0.16, 0.12)
    x_min, x_max = axes.get_xlim()
    if len(ticks := [tick for tick in _X_TICKS if x_min <= tick <= x_max]) > 1:
        axes.set_xticks(ticks)
        axes.xaxis.set_minor_formatter(NullFormatter())
    else:
        axes.xaxis.set_minor_formatter(ScalarFormatter())
    axes.xaxis.set_major_formatter(ScalarFormatter())
    axes.grid(alpha=0.25)


def _draw_labels(
    axes: Axes,
    points: Sequence[PlotPoint],
    get_x: Callable[[PlotPoint], float],
    colors: dict[str, str],
) -> None:
    """Label each point at the first position that overlaps the fewest markers, labels and lines."""
    coordinates = [(get_x(point), point.error_percent) for point in points]
    occupied_boxes = [
        Bbox([pixel, pixel]).padded(_MARKER_RADIUS_PIXELS)
        for pixel in axes.transData.transform(coordinates)
    ]
    paths = [axes.transData.transform_path(line.get_path()) for line in axes.lines]

    def count_collisions(label: Annotation) -> tuple[int, int]:
        box = label.get_window_extent().padded(_LABEL_PADDING_PIXELS)
        outside_count = len(box.corners()) - axes.bbox.count_contains(box.corners())
        line_count = sum(path.intersects_bbox(box, filled=False) for path in paths)
        return box.count_overlaps(occupied_boxes) + outside_count, line_count

    for point, xy in zip(points, coordinates, strict=True):
        color = colors[point.identity.series]
        labels = [
            axes.annotate(
                point.identity.variant,
                xy,
                (distance * x_sign, distance * y_sign),
                textcoords="offset points",
                horizontalalignment=_HORIZONTAL_ALIGNMENTS[x_sign],
                verticalalignment=_VERTICAL_ALIGNMENTS[y_sign],
                color=color,
                fontsize=9,
            )
            for distance, (x_sign, y_sign) in product(_LABEL_DISTANCES_POINTS, _LABEL_DIRECTIONS)
        ]
        best_label = min(labels, key=count_collisions)
        for label in labels:
            if label is not best_label:
                label.remove()
        occupied_boxes.append(best_label.get_window_extent())
        if labels.index(best_label) >= len(_LABEL_DIRECTIONS):
            leader = {"arrowstyle": "-", "color": color, "linewidth": 0.5, "shrinkA": 0}
            axes.annotate("", xy, best_label.xyann, textcoords="offset points", arrowprops=leader)


if __name__ == "__main__":
    run_benchmark(main)
