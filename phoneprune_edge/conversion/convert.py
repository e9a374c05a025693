"""Write a checkpoint's ONNX graphs, and verify on speech that they still compute that model."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path

from phoneprune_edge.common.progress import track_progress
from phoneprune_edge.conversion.float_reference import export_float_reference
from phoneprune_edge.conversion.parity import (
    ProbeClip,
    ReferenceOutput,
    compute_reference_output,
    measure_agreement,
    measure_logit_error,
    read_probe_clips,
)
from phoneprune_edge.conversion.word_offset import measure_word_offset
from phoneprune_edge.errors import ParityError
from phoneprune_edge.model.probing import measure_activation_ranges, profile_padding
from phoneprune_edge.model.whisper import Whisper
from phoneprune_edge.results.export import Agreement, ExportReport, PaddingReport
from phoneprune_edge.speech.bundled_data import read_sample_clips
from phoneprune_edge.speech.clips import Clip, read_clip
from phoneprune_export.checkpoint import Checkpoint
from phoneprune_export.targets import NATIVE, Target
from phoneprune_export.targets.common import drop_incompatible_quantization
from phoneprune_export.transforms.padding_compression import (
    NO_PADDING_COMPRESSION,
    PaddingCompression,
    PaddingCompressionConfig,
    fit_padding_compression,
)
from phoneprune_export.transforms.smoothquant import apply_smoothquant
from phoneprune_runtime import InputError, Transcriber
from phoneprune_runtime.artifact.directories import get_directory_size
from phoneprune_runtime.artifact.manifest import write_manifest
from phoneprune_runtime.languages import UNDETERMINED

# Tried in order, before the full window.
PADDING_CONFIGS = (
    PaddingCompressionConfig(margin_frames=16, representative_count=64),
    PaddingCompressionConfig(margin_frames=96, representative_count=256),
)
_MAX_LOGIT_ERROR = 1e-3
# KL divergence in nats per token. On a stock checkpoint padding compression adds about 0.002, and
# quantization 0.003.
_MAX_PADDING_DIVERGENCE = 0.02
_MAX_DIVERGENCE = 0.1
_logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Conversion:
    report: ExportReport
    padding_compression: PaddingCompression
    # An artifact with the same arithmetic that `Transcriber` can load: the output directory itself,
    # or a copy in the scratch directory if the target is another project's runtime.
    runnable_directory: Path


def convert_checkpoint(
    checkpoint: Checkpoint,
    output_directory: Path,
    scratch_directory: Path,
    *,
    clips: Sequence[Clip] = (),
    target: Target = NATIVE,
    compress_padding: bool = True,
) -> Conversion:
    """Write the artifact with the strongest padding compression that keeps the predictions.

    The parity checks and SmoothQuant use a few of `clips`, or else the bundled samples. Raises
    `ParityError` if the float or the quantized graphs differ too much from the checkpoint.
    """
    # The planner accounts for the loss of token merging, so the parity checks exclude it.
    merging_fraction = checkpoint.token_merging_fraction
    checkpoint = replace(checkpoint, token_merging_fraction=0)
    dequantized = drop_incompatible_quantization(checkpoint, target.decoder_precision).dequantize()
    model = Whisper(dequantized)
    own_clips = [clip for clip in clips if clip.language in (*checkpoint.languages, UNDETERMINED)]
    own_probes = read_probe_clips(own_clips, checkpoint.languages)
    if not own_probes and any(clip.language != UNDETERMINED for clip in own_clips):
        raise InputError(f"{own_clips[0].audio} and every other calibration clip have no samples")
    probes = own_probes or read_probe_clips(read_sample_clips(), checkpoint.languages)
    candidates = _fit_padding_candidates(checkpoint, model, compress_padding)
    strongest = next(candidates)
    references, logit_error = _check_float_graphs(
        dequantized, model, strongest, probes, scratch_directory
    )
    if not checkpoint.is_smoothed:
        ranges = measure_activation_ranges(model, [probe.samples for probe in probes])
        checkpoint, _ = apply_smoothquant(checkpoint, ranges)

    runnable_directory = output_directory
    if not target.has_native_interface:
        runnable_directory = scratch_directory / "runtime-equivalent"
        runnable_directory.mkdir(exist_ok=True)
    padding_compression, agreement = _write_first_accurate_artifact(
        checkpoint,
        target.runtime_equivalent,
        runnable_directory,
        chain([strongest], candidates),
        references,
    )
    if merging_fraction or not target.has_native_interface:
        checkpoint = replace(checkpoint, token_merging_fraction=merging_fraction)
        target.write_artifact(checkpoint, output_directory, padding_compression)
    if target.has_native_interface:
        transcriber = Transcriber(output_directory)
        manifest = replace(
            transcriber.manifest, word_offset_seconds=measure_word_offset(transcriber)
        )
        write_manifest(manifest, output_directory)

    config = padding_compression.config
    report = ExportReport(
        target=target.name,
        size_bytes=get_directory_size(output_directory),
        languages=checkpoint.languages,
        fold=PaddingReport(config.margin_frames, config.representative_count) if config else None,
        logit_error=logit_error,
        agreement=agreement,
        synthetic_speech=not own_probes,
    )
    return Conversion(report, padding_compression, runnable_directory)


def _fit_padding_candidates(
    checkpoint: Checkpoint, model: Whisper, compress_padding: bool
) -> Iterator[PaddingCompression]:
    """Yield padding compressions from the strongest to none, fitting each only when needed."""
    if compress_padding:
        audio = [read_clip(clip) for clip in read_sample_clips()]
        sot_sequence = checkpoint.special_tokens.build_sot_sequence(checkpoint.languages[0])
        profile = profile_padding(model, audio, sot_sequence)
        for config in PADDING_CONFIGS:
            yield fit_padding_compression(profile, config)
    yield NO_PADDING_COMPRESSION


def _check_float_graphs(
    checkpoint: Checkpoint,
    model: Whisper,
    padding_compression: PaddingCompression,
    probes: Sequence[ProbeClip],
    scratch_directory: Path,
) -> tuple[list[ReferenceOutput], float]:
    """Return the float graphs' outputs on `probes`, and their logit error against `model`."""
    with export_float_reference(checkpoint, scratch_directory, padding_compression) as directory:
        float_graphs = Transcriber(directory)
        references = [
            compute_reference_output(float_graphs, probe)
            for probe in track_progress(probes, "Checking graph parity")
        ]
        logit_error = measure_logit_error(float_graphs, model, padding_compression, references[0])
    if not logit_error <= _MAX_LOGIT_ERROR:  # or NaN
        raise ParityError(
            f"the float graphs of {checkpoint.source} differ from torch's logits by "
            f"{logit_error:.2g} of their range, and the limit is {_MAX_LOGIT_ERROR}"
        )
    return references, logit_error


def _write_first_accurate_artifact(
    checkpoint: Checkpoint,
    target: Target,
    directory: Path,
    candidates: Iterator[PaddingCompression],
    references: Sequence[ReferenceOutput],
) -> tuple[PaddingCompression, Agreement]:
    """Write quantized graphs with each of `candidates`, until one does no harm."""
    for padding_compression in candidates:
        target.write_artifact(checkpoint, directory, padding_compression)
        agreement, is_padding_harmful = _check_quantized_graphs(directory, references)
        config = padding_compression.config
        if config is None or not is_padding_harmful:
            break
        _logger.info(
            "Compressing the padding to %d frames harms this model: %s.",
            config.representative_count,
            "using the full window" if config == PADDING_CONFIGS[-1] else "keeping more frames",
        )
    if not agreement.divergence <= _MAX_DIVERGENCE:  # or NaN
        raise ParityError(
            f"8-bit quantization changes the predictions of {checkpoint.source} too much: the KL "
            f"divergence is {agreement.divergence:.2g} nats per token, and the limit is "
            f"{_MAX_DIVERGENCE}"
        )
    return padding_compression, agreement


def _check_quantized_graphs(
    directory: Path, references: Sequence[ReferenceOutput]
) -> tuple[Agreement, bool]:
    """Return the agreement, and whether padding compression causes too much of the divergence."""
    graphs = Transcriber(directory)
    agreement = measure_agreement(graphs, references)
    if agreement.new_loops > 1:  # one can be chance, and fallback decoding repairs it
        return agreement, True
    if agreement.divergence <= _MAX_PADDING_DIVERGENCE:
        return agreement, False
    full_window_agreement = measure_agreement(graphs, references, full_window=True)
    padding_divergence = agreement.divergence - full_window_agreement.divergence
    return agreement, not padding_divergence <= _MAX_PADDING_DIVERGENCE  # or NaN
