"""An artifact's report as tables, which the terminal and the HTML page both render."""

from collections import Counter
from dataclasses import dataclass, field

from phoneprune_edge.results.artifact import ArtifactReport
from phoneprune_edge.results.pruning import PruningReport
from phoneprune_edge.results.record import ConfidenceInterval
from phoneprune_edge.results.validation import StageLatency, StoredValidation

DEGRADATION_NOTE = (
    "A degraded clip went through a simulated telephone line, lossy codec or noisy room, "
    "identically for each model."
)

_MAX_LISTED_LANGUAGES = 8
_BLOCK_LABELS = {"attention": "self-attention", "cross": "cross-attention", "feed": "feed-forward"}
_MODEL_DEFINITIONS = (
    "source: the input checkpoint in float32. dense: its unpruned 8-bit artifact. "
    "built: this artifact."
)


@dataclass(frozen=True)
class Section:
    title: str
    header: list[str] = field(default_factory=list)
    rows: list[list[str]] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    bar_fractions: list[float] = field(default_factory=list)  # one for each row, drawn in HTML


def format_mebibytes(byte_count: float) -> str:
    return f"{byte_count / 2**20:.1f} MiB"


def format_languages(codes: list[str]) -> str:
    return ", ".join(codes) if len(codes) <= _MAX_LISTED_LANGUAGES else f"{len(codes)} languages"


def format_rate(rate: ConfidenceInterval | None) -> str:
    return f"{rate.value:.2%}" if rate else "-"


def format_ratio(ratio: ConfidenceInterval | None, unit: str = "") -> str:
    return ratio.format(unit=unit) if ratio else "-"


def format_summary(artifact: ArtifactReport) -> str:
    """Return one sentence with the artifact's source, languages, size and sparsity."""
    details = [f"{format_mebibytes(artifact.size_bytes)} as {artifact.target}"]
    if artifact.pruning:
        details.append(f"{artifact.pruning.sparsity:.1%} of the matrix weights pruned")
    else:
        details.append("not pruned")
    if artifact.merged:
        details.append(f"{artifact.merged:.0%} of the encoder frame pairs merged")
    return f"{artifact.source} for {format_languages(artifact.languages)}: {', '.join(details)}."


def build_artifact_sections(artifact: ArtifactReport) -> list[Section]:
    pruning, validation = artifact.pruning, artifact.check
    if validation:
        sections = build_validation_sections(validation, artifact.size_bytes)
    else:
        note = "None, because `export` wrote this artifact. `evaluate` and `profile` measure it."
        sections = [Section("Validation", notes=[note])]
    sections.append(_build_size_section(artifact))
    if pruning:
        sections += [_build_block_section(pruning, artifact.sizes), _build_rescue_section(pruning)]
    if pruning and validation:
        sections.append(_build_contrast_section(validation))
    return sections


def build_validation_sections(validation: StoredValidation, size_bytes: int) -> list[Section]:
    """Return the error rates, and the size and latency if any clip was timed."""
    sections = [_build_error_section(validation)]
    if (dense := validation.dense_ms) and (built := validation.built_ms):
        sections.append(_build_latency_section(validation, size_bytes, dense, built))
    return sections


def _build_error_section(validation: StoredValidation) -> Section:
    rows, notes = [], [_MODEL_DEFINITIONS]
    for result in validation.languages:
        rates = [format_rate(rate) for rate in (result.source, result.dense, result.built)]
        ratios = [format_ratio(result.over_source), format_ratio(result.over_dense)]
        rows.append([f"{result.language} {result.metric}", *rates, *ratios, result.verdict])
        speech = f"{result.clips} clips of {result.origin}"
        if result.degraded_clips:
            speech += f", {result.degraded_clips} of them degraded"
        notes.append(f"{result.language}: {speech}; {result.reason}.")
    if any(result.degraded_clips for result in validation.languages):
        notes.append(DEGRADATION_NOTE)
    if any(result.metric == "disagreement" for result in validation.languages):
        notes.append("Disagreement is the edit rate from the source's text, not an error rate.")
    if validation.unchecked:
        notes.append(f"No validation speech for {format_languages(validation.unchecked)}.")
    notes += [f"Earlier attempt: {attempt}." for attempt in validation.earlier_attempts]
    if validation.expected_loss is not None:
        notes.append(
            f"KL divergence predicts {validation.expected_loss:.1%} more errors in the worst "
            "language."
        )
    if validation.verdict == "inconclusive":
        notes.append(
            "For a verdict, pass more transcribed speech by other speakers to --validation."
        )
    limit = f"{1 + validation.max_loss:.2f}x"
    title = f"Validation: {validation.verdict}, at a limit of {limit} the source's errors"
    header = ["", "source", "dense", "built", "built ÷ source (95%)", "built ÷ dense (95%)"]
    return Section(title, [*header, "verdict"], rows, notes)


def _build_latency_section(
    validation: StoredValidation, size_bytes: int, dense: StageLatency, built: StageLatency
) -> Section:
    dense_bytes = size_bytes if validation.goal == "dense" else validation.dense_size_bytes
    ratios = [size_bytes / dense_bytes]
    sizes = [format_mebibytes(dense_bytes), format_mebibytes(size_bytes)]
    rows = [["size", *sizes, f"{ratios[0]:.2f}x"]]
    for label, dense_ms, built_ms in (
        ("latency", dense.total, built.total),
        ("encoder", dense.encoder, built.encoder),
        ("decoder", dense.decoder, built.decoder),
    ):
        ratios.append(built_ms / dense_ms if dense_ms else 1)
        rows.append([label, f"{dense_ms:.1f} ms", f"{built_ms:.1f} ms", f"{ratios[-1]:.2f}x"])
    note = (
        f"Means over clips of {validation.timed_seconds:.1f} s, with {validation.threads} threads "
        "on the build machine. `profile` gives each operator's time on yours."
    )
    if dense.retried or built.retried:
        treatment = "included" if built.includes_retried else "excluded"
        note += f" Retried clips, {treatment}: {dense.retried} in dense, {built.retried} in built."
    return Section("Size and latency", ["", "dense", "built", "ratio"], rows, [note], ratios)


def _build_size_section(artifact: ArtifactReport) -> Section:
    component_bytes: Counter[str] = Counter()
    for name, size_bytes in artifact.sizes.items():
        stack, kind = name.partition(".")[0], name.rpartition(".")[2]
        label = f"{stack} {_BLOCK_LABELS[kind]}" if kind in _BLOCK_LABELS else name
        component_bytes[label] += size_bytes
    component_bytes["graphs and manifest"] = artifact.size_bytes - component_bytes.total()
    rows, fractions, notes = [], [], []
    for label, size_bytes in component_bytes.most_common():
        fractions.append(size_bytes / artifact.size_bytes)
        rows.append([label, format_mebibytes(size_bytes), f"{fractions[-1]:.1%}"])
    if pruning := artifact.pruning:
        notes.append(
            f"The embedding has {pruning.kept_tokens:,} of {pruning.source_tokens:,} tokens, "
            f"and {pruning.embedding_bits}-bit codes in memory."
        )
    return Section("Size by component", ["", "size", "fraction"], rows, notes, fractions)


def _build_block_section(pruning: PruningReport, block_bytes: dict[str, int]) -> Section:
    rows, kept_fractions = [], []
    for block in pruning.blocks:
        unit_name = "neurons" if block.name.endswith("feed") else "heads"
        kept_fractions.append(block.kept_weights / block.source_weights)
        rows.append(
            [
                _format_block_name(block.name),
                f"{block.kept_units} of {block.source_units} {unit_name}",
                " ".join(map(str, block.bits)) if block.kept_units else "-",
                f"{block_bytes.get(block.name, 0) / 2**10:,.0f} KiB",
                f"{kept_fractions[-1]:.0%}",
            ]
        )
    note = (
        "Bits are the kernel widths of query, key, value and output, or of the two feed-forward "
        "matrices. Entropy coding stores fewer."
    )
    header = ["", "kept", "bits", "size", "weights kept"]
    return Section("Pruning and quantization by block", header, rows, [note], kept_fractions)


def _build_rescue_section(pruning: PruningReport) -> Section:
    rows = [
        [_format_block_name(block.name), f"{block.rescued:,}", block.most_lifted or "-"]
        for block in pruning.blocks
        if block.rescued
    ]
    note = (
        "Kept weights that magnitude and the general saliency would each have pruned. A neuron or "
        "head counts with all its weights. Indices are the source model's."
    )
    title = f"Weights rescued by the focus score: {sum(b.rescued for b in pruning.blocks):,}"
    return Section(title, ["", "weights", "largest multiplier"], rows, [note] if rows else [])


def _build_contrast_section(validation: StoredValidation) -> Section:
    rows = [
        [
            f"{result.language} {contrast.name}",
            str(contrast.phones),
            str(contrast.dense_errors),
            str(contrast.built_errors),
        ]
        for result in validation.languages
        for contrast in result.contrasts
    ]
    note = (
        "Substitutions and deletions of target phones. Without transcripts, the reference is the "
        "source's text."
    )
    header = ["", "phones", "dense errors", "built errors"]
    return Section("Errors by contrast", header, rows, [note if rows else "No contrast occurs."])


def _format_block_name(name: str) -> str:
    stack, _, layer_index, kind = name.split(".")
    return f"{stack} {layer_index} {_BLOCK_LABELS[kind]}"
