"""Streaming recognition: partial updates, endpoints and input formats."""

import numpy as np
import pytest

from phoneprune_runtime import InputError, Transcriber
from tests.runtime.simulation import generate_bursts

CHUNK_BYTES = 1001  # odd, so that chunks end within a sample


def emit_letter_per_second(seconds, full_window):
    return b"abcdefgh"[: round(seconds)]


def feed_pcm(stream, samples):
    """Return each update with the stream's position at the time."""
    pcm = (samples * 2**15).astype("<i2").tobytes()
    updates = []
    for start in range(0, len(pcm), CHUNK_BYTES):
        for update in stream.feed(pcm[start : start + CHUNK_BYTES]):
            updates.append((stream.position, update))
    return updates


def test_partial_text_grows_and_is_final_after_the_pause(make_scripted_transcriber):
    stream = make_scripted_transcriber(emit_letter_per_second).live("en", pause=0.7)
    updates = feed_pcm(stream, generate_bursts(0, 2, 3, 2, 2))
    ((endpoint, final),) = [(position, update) for position, update in updates if update.final]
    assert endpoint == pytest.approx(5.7, abs=0.1)
    assert final.text == "abcd"
    assert [update.text for position, update in updates if position < 5.5] == ["ab", "abc", "abcd"]
    assert [(update.text, update.final) for update in stream.finish()] == [("abc", True)]


def test_partial_result_is_the_draft_of_the_next_partial_but_not_of_a_final(
    make_scripted_transcriber,
):
    transcriber = make_scripted_transcriber(
        lambda seconds, _: b"a cut" if seconds < 2 else b"a hut now"
    )
    stream = transcriber.live("en")
    assert feed_pcm(stream, generate_bursts(1.5))[-1][1].text == "a cut"
    transcriber.decoder_inputs.clear()
    assert stream.feed(generate_bursts(0, 0.1, 1))[0].text == "a hut now"
    assert list(map(bytes, transcriber.decoder_inputs[1:4])) == [b"a cut", b"h", b"ut"]
    transcriber.decoder_inputs.clear()
    assert stream.finish()[0].text == "a hut now"
    assert transcriber.decoder_inputs[1:] == [[token] for token in b"a hut now"]


@pytest.mark.parametrize("layout", ["interleaved", "channels last", "channels first"])
def test_stereo_arrays_keep_their_duration(make_scripted_transcriber, layout):
    stream = make_scripted_transcriber(emit_letter_per_second).live("en", channels=2)
    stereo = np.stack([generate_bursts(3)] * 2, axis=1)
    chunks = {
        "interleaved": np.array_split(stereo.ravel(), 7),  # some end within a frame
        "channels last": np.array_split(stereo, 7),
        "channels first": np.array_split(stereo.T, 7, axis=1),
    }
    for chunk in chunks[layout]:
        stream.feed(chunk)
    assert stream.position == pytest.approx(3)
    assert stream.finish()[0].text == "abc"


def test_utterance_is_decoded_before_its_endpoint(make_scripted_transcriber):
    transcriber = make_scripted_transcriber(lambda *_: b"word")
    stream = transcriber.live("en", pause=0.7, partials=False)
    assert feed_pcm(stream, generate_bursts(1, 0.5)) == []
    assert transcriber.decoder_inputs
    transcriber.decoder_inputs.clear()
    assert [update.text for _, update in feed_pcm(stream, generate_bursts(0, 0.5))] == ["word"]
    assert not transcriber.decoder_inputs


def test_empty_final_update_retracts_a_partial(make_scripted_transcriber):
    stream = make_scripted_transcriber(lambda seconds, _: b"oh" if seconds < 1 else b"").live("en")
    updates = [update for _, update in feed_pcm(stream, generate_bursts(1.2, 1))]
    assert updates[0].text == "oh"
    assert not updates[-1].text


@pytest.mark.parametrize(
    ("name", "value"), [("pause", 0), ("sample_rate", 0), ("channels", 0), ("width", 8)]
)
def test_invalid_stream_parameter_is_rejected_with_its_value(tiny_artifact, name, value):
    with pytest.raises(InputError, match=rf"got (\w+=)?{value}$"):
        Transcriber(tiny_artifact).live(**{name: value})
