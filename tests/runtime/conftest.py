from itertools import chain, islice, repeat

import numpy as np
import pytest

from phoneprune_runtime import Transcriber
from phoneprune_runtime.audio.constants import SAMPLE_RATE
from phoneprune_runtime.decoding import fallback, runner
from phoneprune_runtime.inference.decoder_state import DecoderOutput
from tests.runtime.simulation import (
    ENCODER_FRAME_COUNT,
    cover_whole_window,
    detect_loud_frames,
    patch_vad,
)


@pytest.fixture
def make_scripted_transcriber(tiny_artifact, monkeypatch):
    """Return a factory of transcribers whose decoder emits `script(seconds, full_window)` and EOT.

    `language_ranking` lists language codes from the most probable down. A transcriber's
    `decoder_inputs` records the first sequence's tokens for each decoder step.
    """

    def make_transcriber(script, directory=tiny_artifact, language_ranking=()):
        transcriber = Transcriber(directory)
        transcriber.decoder_inputs = []
        special_tokens = transcriber.manifest.special_tokens
        vocabulary_size = transcriber.engine.vocabulary_size
        max_tokens, padding = transcriber.manifest.max_tokens, repeat(special_tokens.end)

        class ScriptedDecoder:
            def __init__(self, engine, cross_cache):
                self.scripts = [
                    list(islice(chain(script(seconds, full_window), padding), max_tokens))
                    for seconds, full_window in cross_cache["script_arguments"].tolist()
                ]
                self.frame_multiplicity = np.ones((len(self.scripts), ENCODER_FRAME_COUNT), int)
                self.emitted_count = 0

            def run_step(self, tokens, skip=0):
                transcriber.decoder_inputs.append(list(tokens[0]))
                shape = (len(tokens), len(tokens[0]) - skip)
                logits = np.zeros((*shape, vocabulary_size), np.float32)
                if tokens[0][skip] == special_tokens.start:
                    for rank, code in enumerate(language_ranking):
                        logits[:, 0, special_tokens.languages[code]] = 9 - rank
                if tokens[0] != [special_tokens.start]:  # not the language detection step
                    # The prefill emits only at its last position.
                    for position in range(-shape[1] if self.emitted_count else -1, 0):
                        for index, script_tokens in enumerate(self.scripts):
                            logits[index, position, script_tokens[self.emitted_count]] = 30
                        self.emitted_count += 1
                logprobs = logits - np.log(np.exp(logits).sum(axis=2, keepdims=True))
                return DecoderOutput(logprobs, np.ones((*shape, ENCODER_FRAME_COUNT), np.float32))

            def discard_tokens(self, token_count):
                self.emitted_count -= token_count

            def reorder_cache(self, sources):
                self.scripts = [self.scripts[source] for source in sources]

        def encode(windows, full_window):
            arguments = [(len(samples) / SAMPLE_RATE, full_window) for samples in windows]
            return {
                "script_arguments": np.array(arguments),
                "key_bias": np.zeros((len(windows), 1, 1, ENCODER_FRAME_COUNT), np.float32),
            }

        transcriber.engine.encode = encode
        monkeypatch.setattr(runner, "DecoderState", ScriptedDecoder)
        monkeypatch.setattr(fallback, "find_regions", cover_whole_window)  # attention is uniform
        patch_vad(monkeypatch, detect_loud_frames)
        return transcriber

    return make_transcriber
