"""PhonePrune's focus score: how much each weight matters for telling a triplet's phones apart.

The score sums, over triplets, the magnitude of a contrastive loss's gradient. A temporal mask keeps
only the gradient at the phone's encoder frames and at its word's decoder positions.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from math import ceil

import torch
from torch import Tensor
from torch.nn import functional

from phoneprune_edge.calibration.tracing import trace_gradients
from phoneprune_edge.calibration.triplets import PhoneOccurrence, Triplet
from phoneprune_edge.common.progress import track_progress
from phoneprune_edge.model.hardware import get_device, get_matmul_dtype
from phoneprune_edge.model.whisper import ModelInput, Whisper
from phoneprune_export.checkpoint import Checkpoint
from phoneprune_export.transforms.padding_compression import PaddingCompression
from phoneprune_export.weight_names import runs_on_encoder_frames
from phoneprune_runtime.audio.constants import SAMPLE_RATE, SAMPLES_PER_ENCODER_FRAME
from phoneprune_runtime.languages import UNSPACED_LANGUAGES

_CONTEXT_SECONDS = 0.8  # an excerpt includes the words within this distance of the phone's word
_MARGIN_SECONDS = 0.05
_FRAMES_PER_SECOND = SAMPLE_RATE / SAMPLES_PER_ENCODER_FRAME


@dataclass(frozen=True)
class Excerpt(ModelInput):
    """A few words around one phone. The two ranges are its temporal mask."""

    phone_frames: range  # encoder frames
    word_positions: range  # the decoder positions that predict the phone's word


@dataclass(frozen=True)
class FocusScore:
    values: Tensor  # of the weight matrix's shape


def cut_excerpts(
    triplet: Triplet, checkpoint: Checkpoint, padding_compression: PaddingCompression
) -> list[Excerpt]:
    """Return the excerpts of the target, the reference and the distractor."""
    occurrences = (triplet.target, triplet.reference, triplet.distractor)
    return [_cut_excerpt(occurrence, checkpoint, padding_compression) for occurrence in occurrences]


def compute_focus_scores(
    model: Whisper, triplets: Sequence[Sequence[Excerpt]], input_means: Mapping[str, Tensor]
) -> Iterator[tuple[str, FocusScore]]:
    """Yield each layer's focus score, normalized to a mean of 1 in each input column."""

    def compute_magnitude(name: str, inputs: Tensor, gradient: Tensor) -> Tensor:
        centered = (inputs - input_means[name]).to(get_matmul_dtype())  # the bias absorbs the mean
        magnitude = (gradient.T @ centered).abs_()
        # Every triplet gets the same total, however confident the model is on it.
        return magnitude.div_(magnitude.mean() + 1e-30)

    for name, total in _sum_gradient_magnitudes(model, triplets, compute_magnitude):
        # Saliency already includes each input's scale, and counting it twice does measurable harm.
        yield name, FocusScore(total.add_(1e-9).div_(total.mean(0)).half())


def compute_published_focus_scores(
    model: Whisper, triplets: Sequence[Sequence[Excerpt]]
) -> Iterator[tuple[str, FocusScore]]:
    """Yield the paper's focus score: the plain sum, min-max normalized in each layer."""

    def compute_magnitude(_name: str, inputs: Tensor, gradient: Tensor) -> Tensor:
        return (gradient.T @ inputs.to(get_matmul_dtype())).abs_()

    for name, total in _sum_gradient_magnitudes(model, triplets, compute_magnitude):
        yield name, FocusScore(total.sub_(total.min()).div_(total.max() + 1e-30))


def _sum_gradient_magnitudes(
    model: Whisper,
    triplets: Sequence[Sequence[Excerpt]],
    compute_magnitude: Callable[[str, Tensor, Tensor], Tensor],
) -> Iterator[tuple[str, Tensor]]:
    layers = model.get_linear_layers()
    totals = {
        name: torch.zeros(layer.weight.shape, device=get_device()) for name, layer in layers.items()
    }
    frame_mask: list[int] = []
    token_mask: list[int] = []

    def accumulate_layer(name: str, inputs: Tensor, gradient: Tensor) -> None:
        mask = frame_mask if runs_on_encoder_frames(name) else token_mask
        totals[name] += compute_magnitude(name, inputs[mask], gradient[mask])

    for excerpts in track_progress(triplets, "Computing focus scores"):
        logits, context = trace_gradients(model, excerpts, layers, accumulate_layer)
        frame_mask = _to_batch_indices([e.phone_frames for e in excerpts], context.frame_counts)
        token_mask = _to_batch_indices([e.word_positions for e in excerpts], context.token_counts)
        assert context.encoder_output is not None
        encoder_outputs = context.encoder_output.split(context.frame_counts)
        loss = _compute_triplet_loss(excerpts, encoder_outputs, logits.split(context.token_counts))
        loss.backward()
    return ((name, totals.pop(name)) for name in layers)


def _to_batch_indices(ranges: Sequence[range], lengths: Sequence[int]) -> list[int]:
    """Convert a range within each sequence to indices into the concatenated sequences."""
    indices: list[int] = []
    offset = 0
    for sequence_range, length in zip(ranges, lengths, strict=True):
        indices += (offset + index for index in sequence_range)
        offset += length
    return indices


def _compute_triplet_loss(
    excerpts: Sequence[Excerpt], encoder_outputs: Sequence[Tensor], logits: Sequence[Tensor]
) -> Tensor:
    """Return a soft-margin triplet loss on the phones, plus the cross-entropy of their words."""
    phone_embeddings, cross_entropies = [], []
    for excerpt, frames, token_logits in zip(excerpts, encoder_outputs, logits, strict=True):
        pooled = frames[list(excerpt.phone_frames)].mean(0) - frames.detach().mean(0)
        phone_embeddings.append(pooled)
        positions = list(excerpt.word_positions)
        labels = torch.tensor([excerpt.tokens[i + 1] for i in positions], device=get_device())
        cross_entropies.append(functional.cross_entropy(token_logits[positions], labels))
    target, reference, distractor = (functional.normalize(e, dim=0) for e in phone_embeddings)
    triplet_loss = functional.softplus(target @ distractor - target @ reference)
    return sum(cross_entropies, start=triplet_loss)


def _cut_excerpt(
    occurrence: PhoneOccurrence, checkpoint: Checkpoint, padding_compression: PaddingCompression
) -> Excerpt:
    utterance, word, phone = occurrence.utterance, occurrence.word, occurrence.phone
    words, language = utterance.words or [], utterance.clip.language
    preceding_words = [w for w in words if word.start - _CONTEXT_SECONDS < w.start < word.start]
    first_word = preceding_words[0] if preceding_words else word
    start_seconds = max(first_word.start - _MARGIN_SECONDS, 0)
    end_seconds = max(w.end for w in words if w.end < word.end + _CONTEXT_SECONDS) + _MARGIN_SECONDS
    samples = utterance.samples[int(start_seconds * SAMPLE_RATE) : int(end_seconds * SAMPLE_RATE)]

    first_frame = int((max(phone.start, word.start) - start_seconds) * _FRAMES_PER_SECOND)
    last_frame = ceil((min(phone.end, word.end) - start_seconds) * _FRAMES_PER_SECOND)
    positions, _ = padding_compression.select_frames(len(samples))

    separator = "" if language in UNSPACED_LANGUAGES else " "
    sot_sequence, encode = (
        checkpoint.special_tokens.build_sot_sequence(language),
        checkpoint.vocabulary.encode,
    )
    token_budget = (checkpoint.dimensions.text_position_count - len(sot_sequence)) // 2
    preceding_text = "".join(separator + w.label.lower() for w in preceding_words)
    prefix = sot_sequence + encode(preceding_text)[-token_budget:]
    tokens = prefix + encode(separator + word.label.lower())[:token_budget]
    return Excerpt(
        samples=samples,
        tokens=tokens,
        padding_compression=padding_compression,
        phone_frames=range(first_frame, min(last_frame + 1, len(positions))),
        word_positions=range(len(prefix) - 1, len(tokens) - 1),
    )
