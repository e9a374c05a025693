"""Keep a pruned model able to tell its own languages from the ones that it no longer supports."""

from collections.abc import Collection, Sequence
from itertools import islice

import numpy as np
import torch
from torch import Tensor

from phoneprune_edge.calibration.data import SpeechByLanguage
from phoneprune_edge.common.progress import track_progress
from phoneprune_edge.model.hardware import autocast_matmuls, create_calibration_model, get_device
from phoneprune_edge.model.whisper import ModelInput, Whisper, record_activations
from phoneprune_edge.speech.bundled_data import FOREIGN_SPEECH_DIRECTORY
from phoneprune_edge.speech.clips import interleave_groups, read_clip
from phoneprune_edge.speech.corpus import read_corpora
from phoneprune_edge.speech.utterances import Utterance
from phoneprune_export.checkpoint import Checkpoint
from phoneprune_export.transforms.padding_compression import PaddingCompression
from phoneprune_export.weight_names import get_block_name, is_cross_attention, is_output_projection
from phoneprune_runtime.audio.constants import SAMPLE_RATE, Samples

DEFAULT_REJECTION_THRESHOLD = 0.0  # nats

_CLIPS_PER_LANGUAGE = 24
_PHRASE_SAMPLES = 4 * SAMPLE_RATE
_MIN_HEAD_CONTRIBUTION = 0.25  # nats, to the log odds of another language
_OWN_SPEECH_PERCENTILE = 95


def list_other_language_tokens(checkpoint: Checkpoint, languages: Collection[str]) -> list[int]:
    """Return the ids of the language tokens that are not in `languages`."""
    token_ids = checkpoint.special_tokens.languages
    return [token_id for code, token_id in token_ids.items() if code not in languages]


def load_foreign_speech(excluded_languages: Collection[str] = ()) -> list[Samples]:
    """Return the bundled synthetic clips, which include English in the same voices."""
    clips = read_corpora([FOREIGN_SPEECH_DIRECTORY])
    return [read_clip(clip) for clip in clips if clip.language not in excluded_languages]


def find_language_detection_heads(
    checkpoint: Checkpoint, speech: SpeechByLanguage, padding_compression: PaddingCompression
) -> dict[str, list[int]]:
    """Return, by block, the cross-attention heads that tell other languages from `speech`'s.

    Such a head is nearly constant on the model's own languages, so K-FAC finds it cheap to remove.
    Its contribution is the first-order effect of replacing its output on foreign speech with its
    mean output on `speech`.
    """
    if not list_other_language_tokens(checkpoint, checkpoint.languages):
        return {}
    model = create_calibration_model(checkpoint)
    projections = {
        name: layer
        for name, layer in model.get_linear_layers().items()
        if is_output_projection(name) and is_cross_attention(get_block_name(name))
    }
    head_outputs: dict[str, Tensor] = {}  # each projection's latest input

    def record_head_outputs(name: str, inputs: Tensor, _outputs: Tensor) -> None:
        head_outputs[name] = inputs

    own_sums = dict.fromkeys(projections, torch.zeros((), device=get_device()))
    contributions = dict(own_sums)
    phrases = interleave_groups(map(_cut_phrases, speech.values()))
    own_clips = list(islice(phrases, _CLIPS_PER_LANGUAGE))
    foreign_clips = load_foreign_speech({*checkpoint.languages, "en"})
    with record_activations(projections, record_head_outputs):
        for samples in own_clips:
            _compute_log_odds(model, checkpoint, samples, padding_compression)
            for name, outputs in head_outputs.items():
                own_sums[name] = own_sums[name] + outputs[0].detach().float()
        for samples in track_progress(foreign_clips, "Finding language-detection heads"):
            log_odds = _compute_log_odds(model, checkpoint, samples, padding_compression)
            gradients = torch.autograd.grad(log_odds, list(head_outputs.values()))
            for (name, outputs), gradient in zip(head_outputs.items(), gradients, strict=True):
                change = outputs[0].detach() - own_sums[name] / len(own_clips)
                by_head = (gradient[0] * change).view(-1, checkpoint.dimensions.head_size).sum(1)
                contributions[name] = contributions[name] + by_head / len(foreign_clips)
    return {
        get_block_name(name): (values >= _MIN_HEAD_CONTRIBUTION).nonzero()[:, 0].tolist()
        for name, values in contributions.items()
    }


@torch.no_grad()
def measure_rejection_threshold(
    pruned: Checkpoint, speech: SpeechByLanguage, padding_compression: PaddingCompression
) -> float | None:
    """Return the log odds of another language above which the runtime may withhold text.

    It is raised above the default until the model's own speech passes, since Whisper confuses
    some languages with related ones and a fine-tune may detect none. None means that the
    vocabulary has no other language.
    """
    if not list_other_language_tokens(pruned, pruned.languages):
        return None
    model, threshold = create_calibration_model(pruned.dequantize()), DEFAULT_REJECTION_THRESHOLD
    for language, utterances in speech.items():
        label = f"Calibrating language rejection ({language})"
        log_odds = [
            float(_compute_log_odds(model, pruned, samples, padding_compression))
            for samples in track_progress(_cut_phrases(utterances), label)
        ]
        threshold = max(threshold, float(np.percentile(log_odds, _OWN_SPEECH_PERCENTILE)))
    return round(threshold, 2)


def _cut_phrases(utterances: Sequence[Utterance]) -> list[Samples]:
    """Return the middle of some utterances, about as long as the runtime's phrases."""
    phrases = []
    for utterance in utterances[:_CLIPS_PER_LANGUAGE]:
        start = max((len(utterance.samples) - _PHRASE_SAMPLES) // 2, 0)
        phrases.append(utterance.samples[start : start + _PHRASE_SAMPLES])
    return phrases


def _compute_log_odds(
    model: Whisper,
    checkpoint: Checkpoint,
    samples: Samples,
    padding_compression: PaddingCompression,
) -> Tensor:
    """Return the log odds of any other language against the likeliest of the checkpoint's."""
    special_tokens = checkpoint.special_tokens
    model_input = ModelInput(samples, [special_tokens.start], padding_compression)
    audio, text, context = model.embed([model_input])
    with autocast_matmuls():  # only the decoder needs gradients
        logits = model.decode(text.requires_grad_(), model.encode(audio, context))[0]
    own_ids = [special_tokens.languages[code] for code in checkpoint.languages]
    other_ids = list_other_language_tokens(checkpoint, checkpoint.languages)
    return logits[other_ids].logsumexp(0) - logits[own_ids].max()
