"""Distillation from the source model or from another teacher, with fixed masks."""

from copy import deepcopy
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from phoneprune_edge.calibration.examples import Condition
from phoneprune_edge.calibration.statistics import CalibrationStatistics
from phoneprune_edge.compression import distillation
from phoneprune_edge.compression.config import PruningConfig
from phoneprune_edge.compression.pipeline import compress_model
from phoneprune_edge.model import hardware
from phoneprune_edge.model.whisper import Whisper
from phoneprune_runtime.audio.constants import SAMPLE_RATE
from tests.edge.compression.plans import make_plan


@pytest.fixture(params=[torch.float32, torch.bfloat16], ids=str)
def matmul_dtype(request, monkeypatch):
    """Select the dtype through the processor's features. A CPU without BF16 emulates it."""
    features = ["avx512bf16"] if request.param == torch.bfloat16 else []
    monkeypatch.setattr(hardware, "detect_processor", lambda: SimpleNamespace(features=features))
    hardware.get_matmul_dtype.cache_clear()
    assert hardware.get_device() != "cpu" or hardware.get_matmul_dtype() == request.param
    yield
    hardware.get_matmul_dtype.cache_clear()


def compute_divergence(student, teacher, example):
    student_logprobs, teacher_logprobs = (
        Whisper(checkpoint)
        .compute_logits(example.samples, example.tokens, example.padding_compression)
        .log_softmax(-1)
        for checkpoint in (student, teacher)
    )
    return float((teacher_logprobs.exp() * (teacher_logprobs - student_logprobs)).sum(-1).mean())


@pytest.fixture
def example(statistics, monkeypatch):
    """The only example of every epoch."""
    excluded = {Condition.SILENCE, Condition.NOISE, Condition.FULL_WINDOW}
    example = next(e for e in statistics.build_examples() if excluded.isdisjoint(e.conditions))
    example = replace(example, samples=example.samples[:SAMPLE_RATE])  # emulated BF16 is slow
    monkeypatch.setattr(CalibrationStatistics, "build_examples", lambda _: [example])
    monkeypatch.setattr(distillation, "build_examples", lambda *_: [example])
    return example


@pytest.mark.usefixtures("matmul_dtype")
def test_distillation_reduces_divergence_and_keeps_the_masks(statistics, example):
    source, source_weights = statistics.checkpoint, deepcopy(statistics.checkpoint.weights)
    pruned, _ = compress_model(statistics, PruningConfig(method="l1"))
    distilled, _ = compress_model(statistics, PruningConfig(method="l1", distillation_epochs=24))
    initial_divergence = compute_divergence(pruned, source, example)
    assert compute_divergence(distilled, source, example) < 0.98 * initial_divergence
    assert len(pruned.masks) == len(statistics.matrix_names)
    for name, mask in pruned.masks.items():
        np.testing.assert_array_equal(distilled.weights[name] != 0, mask)
    np.testing.assert_equal(source.weights, source_weights)


def test_a_teacher_moves_a_planned_model_toward_it(statistics, pruning_config, example):
    source, name = statistics.checkpoint, "decoder.layers.1.feed.out.weight"
    teacher = replace(
        source, source="larger", weights=source.weights | {name: -source.weights[name]}
    )
    plan = make_plan(statistics, unit_counts={"encoder.layers.0.feed": 20})
    config = replace(pruning_config, distillation_epochs=48)
    self_distilled, report = compress_model(statistics, config, plan)
    assert report.teacher is None
    taught, report = compress_model(
        statistics, config, plan, teacher_statistics=replace(statistics, checkpoint=teacher)
    )
    assert report.teacher == "larger"
    assert taught.dimensions.unit_counts == plan.unit_counts
    divergence = compute_divergence(taught, teacher, example)
    assert divergence < 0.99 * compute_divergence(self_distilled, teacher, example)
