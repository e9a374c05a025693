"""Predict the increase in error rate from KL divergence, which is far less noisy to measure."""

from random import Random

import numpy as np
import torch
from torch import Tensor

from phoneprune_edge.calibration.statistics import CalibrationStatistics
from phoneprune_edge.calibration.tracing import run_forward
from phoneprune_edge.common.progress import track_progress
from phoneprune_edge.evaluation.validation import AccuracyValidator
from phoneprune_edge.model.hardware import create_calibration_model
from phoneprune_edge.model.whisper import ModelInput
from phoneprune_export.checkpoint import Checkpoint
from phoneprune_runtime.audio.constants import WINDOW_SAMPLES
from phoneprune_runtime.languages import UNSPACED_LANGUAGES

# A divergence D from a model of entropy H adds about this factor times D ÷ H to its errors.
ERROR_GROWTH_FACTOR = 1.5
# By that rule, the relative increase in errors from padding compression and 8-bit quantization.
EXPORT_ERROR_INCREASE = 0.01

_VALIDATION_CLIP_COUNT = 24  # of each language
_MERGING_EXAMPLE_COUNT = 48
_MEASURED_FRACTIONS = (0.2, 0.5, 0.75, 1.0)  # of token merging; the others are interpolated
_MERGING_FRACTIONS = (np.arange(4, 21) / 20).tolist()
_MAX_TOKEN_DIVERGENCE = 1  # nats; a token can be wrong only once


@torch.no_grad()
def predict_error_increases(
    statistics: CalibrationStatistics, pruned: Checkpoint, validator: AccuracyValidator
) -> list[float]:
    """Return the relative increase in errors of each language that has text.

    Both models are teacher-forced with the baseline's hypotheses for the validation speech.
    """
    source, padding_compression = statistics.checkpoint, statistics.padding_compression
    source_ids = np.array(pruned.source_token_ids)
    teacher = create_calibration_model(source)
    student = create_calibration_model(pruned.dequantize())
    increases = []
    for language, validation_set in validator.validation_sets.items():
        sot_sequence, sums = pruned.special_tokens.build_sot_sequence(language), torch.zeros(2)
        first_position = len(sot_sequence) - 1
        prefix = "" if language in UNSPACED_LANGUAGES else " "
        pairs = zip(validation_set.samples, validator.references.dense[language], strict=True)
        clips = [(s.audio, text) for s, text in pairs if len(s.audio) <= WINDOW_SAMPLES]
        label = f"Measuring KL divergence ({language})"
        for audio, text in track_progress(clips[:_VALIDATION_CLIP_COUNT], label):
            tokens = sot_sequence + pruned.vocabulary.encode((prefix + text).rstrip())
            tokens = tokens[: source.dimensions.text_position_count]
            teacher_input = ModelInput(audio, source_ids[tokens].tolist(), padding_compression)
            teacher_logits, _ = run_forward(teacher, [teacher_input])
            student_logits, _ = run_forward(
                student, [ModelInput(audio, tokens, padding_compression)]
            )
            sums += _sum_divergence_and_entropy(
                teacher_logits[first_position:, source_ids].softmax(-1),
                student_logits[first_position:].log_softmax(-1),
            )
        divergence, entropy = sums
        if entropy > 0:
            increases.append(
                EXPORT_ERROR_INCREASE + ERROR_GROWTH_FACTOR * float(divergence / entropy)
            )
    return increases


def measure_token_merging_divergence(statistics: CalibrationStatistics) -> dict[float, float]:
    """Return divergence ÷ entropy on calibration examples, by the fraction of merged pairs."""
    ratios = statistics.cache.get_or_compute_json("merging", lambda: _compute_ratios(statistics))
    roots = np.cbrt(np.maximum.accumulate(ratios))  # the ratio is about cubic in the fraction
    interpolated = np.interp(_MERGING_FRACTIONS, _MEASURED_FRACTIONS, roots) ** 3
    return dict(zip(_MERGING_FRACTIONS, interpolated.tolist(), strict=True))


@torch.no_grad()
def _compute_ratios(statistics: CalibrationStatistics) -> list[float]:
    model = create_calibration_model(statistics.checkpoint)
    examples = [example for example in statistics.build_examples() if example.padding_compression]
    selected = Random(0).sample(examples, min(len(examples), _MERGING_EXAMPLE_COUNT))
    sums = torch.zeros(len(_MEASURED_FRACTIONS), 2)
    for example in track_progress(selected, "Measuring token merging"):
        outputs = []
        for fraction in (0, *_MEASURED_FRACTIONS):
            model.token_merging_fraction = fraction
            logits, _ = run_forward(model, [example])
            outputs.append(logits[example.prompt_length :].log_softmax(-1))
        unmerged, *merged = outputs
        results = [_sum_divergence_and_entropy(unmerged.exp(), logprobs) for logprobs in merged]
        sums += example.weight * torch.stack(results)
    return (sums[:, 0] / sums[:, 1].clamp(min=1e-9)).tolist()


def _sum_divergence_and_entropy(
    reference_probabilities: Tensor, log_probabilities: Tensor
) -> Tensor:
    """Return the clipped KL divergence and the reference's entropy, each summed over tokens."""
    entropy = torch.special.entr(reference_probabilities).sum(-1)
    cross_entropy = -(reference_probabilities * log_probabilities).sum(-1)
    divergence = (cross_entropy - entropy).clamp(0, _MAX_TOKEN_DIVERGENCE)
    return torch.stack([divergence.sum(), entropy.sum()]).cpu()
