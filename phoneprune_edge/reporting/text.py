"""Reports as plain text."""

from collections.abc import Sequence

from phoneprune_edge.reporting.sections import (
    DEGRADATION_NOTE,
    Section,
    build_artifact_sections,
    build_validation_sections,
    format_languages,
    format_mebibytes,
    format_rate,
    format_ratio,
    format_summary,
)
from phoneprune_edge.results.alignment import AlignmentReport
from phoneprune_edge.results.artifact import ArtifactReport
from phoneprune_edge.results.build import BuildReport
from phoneprune_edge.results.evaluation import EvaluationReport, VerificationReport
from phoneprune_edge.results.export import ExportReport
from phoneprune_edge.results.pruning import PruningReport
from phoneprune_runtime.profiling import Profile

_MAX_LISTED_OPERATORS = 12


def format_table(rows: Sequence[Sequence[str]]) -> str:
    """Align the first column to the left and the others to the right."""
    label_width, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    return "\n".join(
        "  ".join([label.ljust(label_width), *map(str.rjust, cells, widths)]).rstrip()
        for label, *cells in rows
    )


def format_pruning(report: PruningReport) -> str:
    triplets, details = report.triplets, [report.method]
    if triplets.count:
        details.append(f"gamma {report.gamma:g}")
        details.append(f"{triplets.count} triplets ({triplets.minimal_pairs} minimal pairs)")
    if epochs := report.recovery_passes:
        origin = f" from {report.teacher}" if report.teacher else ""
        details.append(f"{epochs:g} distillation {'epoch' if epochs == 1 else 'epochs'}{origin}")
    else:
        details.append("no distillation")
    speech = ", ".join(f"{minutes:.0f} min of {code}" for code, minutes in report.minutes.items())
    lines = [
        f"Pruned {report.sparsity:.1%} of the transformer matrices: {', '.join(details)}.",
        f"Calibrated on {speech}{' (synthetic speech)' if report.synthetic_speech else ''}.",
    ]
    if codes := ", ".join(triplets.languages_without_table):
        lines.append(
            f"No contrast table for {codes}: scored on all speech frames, without triplets."
        )
    if triplets.scarce_contrasts:
        lines.append(f"Too few occurrences of: {'; '.join(triplets.scarce_contrasts)}.")
    return "\n".join(lines)


def format_alignment(report: AlignmentReport) -> str:
    counts = ", ".join(f"{count} in {code}" for code, count in report.aligned.items())
    lines = [f"Aligned recordings: {counts}."]
    if report.transcribed:
        lines.append(f"The model transcribed {report.transcribed} of them.")
    if codes := ", ".join(report.read_by_letter):
        lines.append(f"No G2P for {codes}: the phones tier holds letters.")
    lines += [f"No speech, or too much text for its duration: {path}" for path in report.unaligned]
    return "\n".join(lines)


def format_export(report: ExportReport) -> str:
    size, languages = format_mebibytes(report.size_bytes), format_languages(report.languages)
    window = f"padding compressed to {report.fold.groups} frames" if report.fold else "full window"
    speech = "synthetic English speech" if report.synthetic_speech else "calibration speech"
    lines = [
        f"Exported {size} for {languages}, {window}.",
        f"Float graphs match torch's logits to {report.logit_error:.0e} of their range.",
        f"On {speech} the quantized graphs predict {report.agreement.same_tokens:.1%} of the "
        f"float graphs' tokens (KL divergence {report.agreement.divergence:.4f}).",
    ]
    if report.target != "native":
        lines.append(f"`verify` runs the {report.target} files in their host.")
    return "\n".join(lines)


def format_build(report: BuildReport) -> str:
    stages = [format_pruning(report.pruning)] if report.pruning else []
    stages.append(format_export(report.export))
    sections = build_validation_sections(report.to_stored_validation(), report.export.size_bytes)
    paragraphs = ["\n".join(stages), *map(_format_section, sections)]
    if report.page:
        paragraphs.append(f"The full report: {report.page}")
    return "\n\n".join(paragraphs)


def format_artifact(report: ArtifactReport) -> str:
    sections = map(_format_section, build_artifact_sections(report))
    return "\n\n".join([format_summary(report), *sections])


def format_evaluation(report: EvaluationReport) -> str:
    """Return one table for each baseline, or the model's own scores if there is none."""
    if baseline_count := len(report.languages[0].baselines):
        return "\n\n".join(_format_comparison(report, index) for index in range(baseline_count))
    rows = [["language", "clips", "metric", "error rate (95%)", "mean ms", "p95 ms"]]
    for result in report.languages:
        error_rate, latency = result.model.error.format(100, "%"), result.model.latency_ms
        latencies = [f"{latency.mean:.0f}", f"{latency.p95:.0f}"]
        rows.append([result.language, str(result.clips), result.metric, error_rate, *latencies])
    return format_table(rows)


def format_verification(report: VerificationReport) -> str:
    header = ["", "clips", "same text", "disagreement (95%)", "source", "host"]
    rows = [[*header, "host ÷ source (95%)", "mean ms"]]
    for result in report.languages:
        rows.append(
            [
                f"{result.language} {result.metric}",
                str(result.clips),
                str(result.same_texts),
                result.disagreement.format(100, "%", digits=1),
                format_rate(result.source_error),
                format_rate(result.error),
                format_ratio(result.error_ratio),
                f"{result.latency_ms.mean:.0f}",
            ]
        )
    lines = [
        f"The {report.target} artifact in {report.host} (host), against {report.source} in "
        "float32 (source):",
        format_table(rows),
    ]
    if degraded_count := sum(result.degraded_clips for result in report.languages):
        lines.append(f"Degraded clips: {degraded_count}. {DEGRADATION_NOTE}")
    for clip in report.most_changed:
        lines += [clip.audio, f"  source: {clip.source}", f"  host:   {clip.host}"]
    for result in report.languages:
        if result.failure:
            lines.append(f"Failed in {result.language}: {result.failure}.")
    return "\n".join(lines)


def format_profile(report: Profile) -> str:
    overview = {
        "processor": f"{report.processor.name}, {report.threads} threads",
        "features": " ".join(report.processor.features),
        "artifact": format_mebibytes(report.size_bytes),
        "load time": f"{report.load_ms:.0f} ms",
        "runs": f"{report.runs}, each {report.audio_seconds:.1f} s of audio, "
        f"{report.tokens:.0f} tokens and {report.retries:g} retries",
        "real-time factor": f"{report.real_time_factor:.4f}",
        "peak memory": f"{report.peak_memory_bytes / 1e6:.0f} MB",
    }
    stage_rows = [["stage (ms)", "mean", "p50", "p95"]]
    for name, latency in report.stages_ms.items():
        stage_rows.append([name, *(f"{ms:.2f}" for ms in (latency.mean, latency.p50, latency.p95))])
    total_ms = sum(operator.ms for operator in report.operators)
    operator_rows = [["operator (traced run)", "calls", "ms", "fraction"]]
    for operator in report.operators[:_MAX_LISTED_OPERATORS]:
        label, fraction = f"{operator.graph} {operator.name}", f"{operator.ms / total_ms:.0%}"
        operator_rows.append([label, str(operator.calls), f"{operator.ms:.2f}", fraction])
    overview_text = "\n".join(f"{name:<18}{value}" for name, value in overview.items())
    return "\n\n".join([overview_text, format_table(stage_rows), format_table(operator_rows)])


def _format_section(section: Section) -> str:
    tables = [format_table([section.header, *section.rows])] if section.rows else []
    return "\n".join([section.title, *tables, *section.notes])


def _format_comparison(report: EvaluationReport, baseline_index: int) -> str:
    rows = [["95% intervals", "baseline", "model", "model ÷ baseline"]]
    for result in report.languages:
        baseline = result.baselines[baseline_index]
        rows.append(
            [
                f"{result.language} {result.metric}, {result.clips} clips",
                baseline.score.error.format(100, "%"),
                result.model.error.format(100, "%"),
                format_ratio(baseline.error_ratio, unit="x"),
            ]
        )
        baseline_ms, model_ms = baseline.score.latency_ms.mean, result.model.latency_ms.mean
        latencies = [f"{baseline_ms:.0f} ms", f"{model_ms:.0f} ms"]
        rows.append([f"{result.language} latency", *latencies, f"{model_ms / baseline_ms:.2f}x"])
    return f"Baseline: {report.languages[0].baselines[baseline_index].name}\n{format_table(rows)}"
