"""Knowledge distillation into a pruned model, with its masks and its structure fixed."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import count, islice
from math import ceil
from typing import Self

import torch
from torch import Tensor, nn

from phoneprune_edge.calibration.examples import (
    CalibrationExample,
    build_examples,
    get_token_weights,
    make_batches,
)
from phoneprune_edge.calibration.factors import KfacFactors
from phoneprune_edge.calibration.statistics import CalibrationStatistics
from phoneprune_edge.calibration.tracing import run_forward
from phoneprune_edge.common.progress import track_progress
from phoneprune_edge.compression.kfac_operator import KfacOperator
from phoneprune_edge.compression.teacher import Teacher
from phoneprune_edge.model.hardware import create_calibration_model, get_device, get_matmul_dtype
from phoneprune_edge.model.whisper import Whisper
from phoneprune_export.checkpoint import Checkpoint
from phoneprune_export.weight_names import is_in_encoder

# A step's norm, relative to its matrix's. At 1e-3 the steps add more error than they remove.
_ENCODER_LEARNING_RATE, _DECODER_LEARNING_RATE = 2e-4, 1e-4
# Another model is much farther from the student than the source is, so larger steps pay.
_TEACHER_LEARNING_RATE_FACTOR = 4
_WARMUP_FRACTION = 0.05
_MOMENTUM = 0.85
_DAMPING = 0.05  # added to the Hessian's eigenvalues, whose mean is 1
_GRADIENT_ACCUMULATION_STEPS = 2


@dataclass(frozen=True)
class NaturalGradientOptimizer:
    """Normalized gradient descent on one masked layer, preconditioned by K-FAC."""

    layer: nn.Linear  # the student's, which may be bfloat16
    weight: Tensor  # the float32 master copy
    bias: Tensor
    mask: Tensor | float  # 1 without unstructured pruning
    input_mean: Tensor
    operator: KfacOperator
    step_norm: float

    @classmethod
    def create(cls, name: str, layer: nn.Linear, pruned: Checkpoint, factors: KfacFactors) -> Self:
        """Give `layer` its own parameters: its present ones may be the source's arrays."""
        weight, bias = (
            torch.tensor(pruned.weights[f"{name}.{part}"], device=get_device())
            for part in ("weight", "bias")
        )
        layer.weight = nn.Parameter(weight.to(get_matmul_dtype()))
        layer.bias = nn.Parameter(bias.to(get_matmul_dtype()))
        operator, mask = KfacOperator.from_factors(factors), pruned.masks.get(f"{name}.weight")
        learning_rate = _ENCODER_LEARNING_RATE if is_in_encoder(name) else _DECODER_LEARNING_RATE
        return cls(
            layer=layer,
            weight=weight,
            bias=bias,
            mask=1.0 if mask is None else torch.from_numpy(mask).to(get_device()),
            input_mean=factors.input_mean,
            operator=operator,
            step_norm=learning_rate * float((weight * operator.compute_weight_scale()).norm()),
        )

    @torch.no_grad()
    def step(self, lr_scale: float) -> None:
        """Update the layer. Its `grad` tensors are the momentum buffers, and only decay."""
        operator, weight_scale = self.operator, self.operator.compute_weight_scale()
        gradient, bias_gradient = self.layer.weight.grad, self.layer.bias.grad
        assert gradient is not None and bias_gradient is not None
        # Not in place: in float32, `gradient.float()` is the momentum buffer itself.
        centered = gradient.float().addr(bias_gradient.float(), self.input_mean, alpha=-1)
        inverse_eigenvalues = operator.compute_eigenvalues().add_(_DAMPING).reciprocal_()
        update = operator.apply(centered.div_(weight_scale).mul_(self.mask), inverse_eigenvalues)
        update.mul_(self.mask)
        bias_update = operator.apply_to_outputs(
            (bias_gradient[:, None] / operator.output_scale).to(gradient.dtype),
            (operator.output_eigenvalues + _DAMPING).reciprocal(),
        )
        step_size = lr_scale * self.step_norm / (update.norm() + 1e-30)
        update.div_(weight_scale).mul_(step_size)
        bias_step = step_size * (bias_update / operator.output_scale)[:, 0]
        self.weight.sub_(update)
        self.bias.add_(update @ self.input_mean - bias_step)
        self.layer.weight.copy_(self.weight)
        self.layer.bias.copy_(self.bias)
        gradient *= _MOMENTUM
        bias_gradient *= _MOMENTUM


def run_distillation(
    pruned: Checkpoint,
    statistics: CalibrationStatistics,
    load_factors: Callable[[str], KfacFactors],
    epochs: float,
    teacher_statistics: CalibrationStatistics | None = None,
) -> Checkpoint:
    """Return `pruned` after `epochs` on the calibration speech.

    `load_factors` gives the K-FAC factors of a matrix of `pruned`. The teacher is the model of
    `teacher_statistics`, or else the source.
    """
    teacher = Teacher.create(teacher_statistics or statistics, pruned)
    student = create_calibration_model(pruned)
    optimizers = {
        name: NaturalGradientOptimizer.create(name, layer, pruned, load_factors(name))
        for name, layer in student.get_linear_layers().items()
    }
    step_count = ceil(
        epochs * len(make_batches(statistics.build_examples())) / _GRADIENT_ACCUMULATION_STEPS
    )
    batches = _generate_batches(teacher, statistics)
    peak_scale = _TEACHER_LEARNING_RATE_FACTOR if teacher_statistics else 1
    for step in track_progress(range(step_count), "Distilling"):
        for batch in islice(batches, _GRADIENT_ACCUMULATION_STEPS):
            _compute_distillation_loss(student, teacher, batch).backward()
        # Linear warm-up, then linear decay.
        lr_scale = min((step + 1) / (_WARMUP_FRACTION * step_count), 1 - step / step_count)
        for optimizer in optimizers.values():
            optimizer.step(peak_scale * lr_scale)
    weights = dict(pruned.weights)
    for name, optimizer in optimizers.items():
        weights[f"{name}.weight"] = optimizer.weight.cpu().numpy()
        weights[f"{name}.bias"] = optimizer.bias.cpu().numpy()
    return replace(pruned, weights=weights)


def _generate_batches(
    teacher: Teacher, statistics: CalibrationStatistics
) -> Iterator[list[CalibrationExample]]:
    """Yield batches without end. Each epoch augments the speech differently."""
    for seed in count(1):
        examples = build_examples(
            teacher.pseudo_labels, statistics.checkpoint, statistics.padding_compression, seed
        )
        yield from make_batches(examples, seed)


def _compute_distillation_loss(
    student: Whisper, teacher: Teacher, batch: Sequence[CalibrationExample]
) -> Tensor:
    """Return the cross-entropy with the teacher's distribution."""
    targets = teacher.predict(batch)
    logits, _ = run_forward(student, batch)
    cross_entropy = nn.functional.cross_entropy(logits, targets, reduction="none")
    return (cross_entropy * get_token_weights(batch)).mean()
