"""The speech that ships in the package."""

from phoneprune_edge.speech.bundled_data import SENTENCES_PATH, read_conversational_clips
from phoneprune_edge.speech.clips import read_clip, sort_by_recording
from phoneprune_runtime.audio.stationarity import is_stationary


def test_conversational_clips_hold_speech_with_new_texts():
    clips = read_conversational_clips()
    texts = {clip.text for clip in clips}
    assert len(texts) == len(clips) >= 200
    assert texts.isdisjoint(SENTENCES_PATH.read_text("utf-8").splitlines())
    assert {clip.language for clip in clips} == {"en"}
    assert not any(is_stationary(read_clip(clip)) for clip in sort_by_recording(clips))
