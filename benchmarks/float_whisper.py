"""The baseline of error ratios: transformers' greedy float32 Whisper on the full window."""

from collections.abc import Sequence
from pathlib import Path

import torch
import transformers

from phoneprune_edge.speech.clips import Clip, read_clip
from phoneprune_runtime.audio.constants import SAMPLE_RATE

_BATCH_SIZES = {"cpu": 8, "cuda": 32}


class FloatWhisper:
    """The checkpoint in `model_directory`, on CUDA if it is available."""

    def __init__(self, model_directory: Path) -> None:
        self.device = "cuda" if torch.cuda.is_available() else "cpu"
        self.batch_size = _BATCH_SIZES[self.device]
        self._tokenizer = transformers.WhisperTokenizer.from_pretrained(model_directory)
        self._network = transformers.WhisperForConditionalGeneration.from_pretrained(
            model_directory, dtype=torch.float32
        ).to(self.device)
        config = self._network.config
        self._extractor = transformers.WhisperFeatureExtractor(feature_size=config.num_mel_bins)
        self._max_new_tokens = config.max_target_positions // 2  # as in OpenAI's implementation

    def transcribe_batch(self, clips: Sequence[Clip]) -> list[str]:
        """Return the text of each of `clips`, which share a language and last at most 30 s."""
        audio = list(map(read_clip, clips))
        inputs = self._extractor(audio, sampling_rate=SAMPLE_RATE, return_tensors="pt")
        options = {"language": clips[0].language, "task": "transcribe"}
        if not getattr(self._network.generation_config, "is_multilingual", True):
            options = {}
        # By default, cuDNN's convolutions round their inputs to TensorFloat-32.
        with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
            sequences = self._network.generate(
                inputs.input_features.to(self.device),
                max_new_tokens=self._max_new_tokens,
                **options,
            )
        return [self._decode_tokens(tokens) for tokens in sequences.tolist()]

    def _decode_tokens(self, tokens: list[int]) -> str:
        tokenizer = self._tokenizer
        text_tokens = [token for token in tokens if token < tokenizer.eos_token_id]
        return tokenizer.decode(text_tokens, clean_up_tokenization_spaces=False).strip()
