"""Language identification of unlabelled clips."""

from collections import Counter
from types import SimpleNamespace

import numpy as np
import soundfile

from phoneprune_edge.speech.clips import Clip
from phoneprune_edge.speech.language_detection import detect_languages
from phoneprune_runtime.audio.constants import SAMPLE_RATE
from phoneprune_runtime.languages import UNDETERMINED


def test_rare_language_is_kept_only_if_requested(tmp_path, caplog):
    clips = [Clip(tmp_path / f"{index:02}.wav", UNDETERMINED) for index in range(30)]
    for clip in clips:
        soundfile.write(clip.audio, np.zeros(SAMPLE_RATE), SAMPLE_RATE)

    def count_detections(requested_languages):
        codes = iter(["cy"] + ["en"] * 19 + ["ko"] * 10)
        transcriber = SimpleNamespace(
            transcribe=lambda _: SimpleNamespace(text="a", language=next(codes))
        )
        return Counter(
            c.language for c in detect_languages(clips, transcriber, requested_languages)
        )

    assert count_detections([]) == {"en": 19, "ko": 10}
    assert "Excluded clips: 1 cy" in caplog.text
    assert count_detections(["en", "ko", "CY"]) == {"cy": 1, "en": 19, "ko": 10}
