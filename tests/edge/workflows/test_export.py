"""`export_artifact`: its parity checks, padding compression, languages and targets."""

import logging
from dataclasses import replace

import numpy as np
import pytest
import soundfile

from phoneprune_edge import ParityError, build_artifact, export_artifact, inspect_artifact
from phoneprune_edge.conversion import convert, parity
from phoneprune_edge.conversion.languages import drop_unsupported_languages
from phoneprune_edge.results.export import PaddingReport
from phoneprune_export.checkpoint_storage import save_checkpoint
from phoneprune_export.graphs import frontend, layers
from phoneprune_export.quantization import quantize_group_wise
from phoneprune_export.targets import SHERPA
from phoneprune_export.transforms.padding_compression import PaddingCompressionConfig
from phoneprune_runtime import InputError, Transcriber
from phoneprune_runtime.artifact.manifest import read_manifest
from tests.tiny_models import write_tiny_checkpoint

pytestmark = pytest.mark.usefixtures("quick_pipeline")


def compute_key_bias(directory, samples):
    return Transcriber(directory).engine.encode([samples], full_window=False)["key_bias"].ravel()


@pytest.mark.network
@pytest.mark.parametrize(
    ("second_config", "expected", "remedy"),
    [
        (PaddingCompressionConfig(16, 64), PaddingReport(16, 64), "keeping more frames"),
        (PaddingCompressionConfig(0, 2), None, "using the full window"),
    ],
)
def test_harmful_padding_compression_is_weakened_or_disabled(
    tmp_path, monkeypatch, caplog, second_config, expected, remedy
):
    caplog.set_level(logging.INFO, "phoneprune_edge")
    monkeypatch.setattr(parity, "PROBE_CLIP_COUNT", 1)
    monkeypatch.setattr(convert, "PADDING_CONFIGS", (PaddingCompressionConfig(0, 1), second_config))
    report = export_artifact("openai/whisper-tiny", tmp_path / "out")
    assert report.fold == expected
    assert report.agreement.divergence < 0.02
    assert remedy in caplog.text


def test_padding_compression_can_be_disabled(fixed_text_checkpoint, tmp_path, samples):
    export_artifact(fixed_text_checkpoint, tmp_path / "out", fold=False)
    assert len(compute_key_bias(tmp_path / "out", samples)) == 1500


@pytest.mark.parametrize(("target", "expected_fraction"), [("native", 0.4), ("sherpa-onnx", 0)])
def test_token_merging_applies_only_in_our_own_hosts(
    checkpoint, tmp_path, samples, target, expected_fraction
):
    source, output = tmp_path / "source", tmp_path / "out"
    source.mkdir()
    save_checkpoint(replace(checkpoint, token_merging_fraction=0.4, languages=["en"]), source)
    report = export_artifact(source, output, target=target)
    assert read_manifest(output).token_merging_fraction == expected_fraction
    if expected_fraction:
        frame_multiplicity = np.exp(compute_key_bias(output, samples))[: -report.fold.groups]
        assert np.isclose(frame_multiplicity, 2).sum() > len(samples) // 640 * 0.4


def test_wrong_float_graphs_fail_the_export(tiny_checkpoint, tmp_path, monkeypatch):
    build_log_mel = frontend._build_log_mel

    def build_negated_log_mel(graph_layers, samples):
        return graph_layers.graph.add_node("Neg", build_log_mel(graph_layers, samples))

    monkeypatch.setattr(frontend, "_build_log_mel", build_negated_log_mel)
    with pytest.raises(ParityError, match="differ from torch's logits"):
        export_artifact(tiny_checkpoint, tmp_path / "out")
    assert not list(tmp_path.iterdir())


def test_wrong_quantized_graphs_fail_the_export(tiny_checkpoint, tmp_path, monkeypatch):
    monkeypatch.setattr(
        layers, "quantize_group_wise", lambda weight, bias: quantize_group_wise(-9 * weight, bias)
    )
    with pytest.raises(ParityError, match="8-bit quantization changes the predictions"):
        export_artifact(tiny_checkpoint, tmp_path / "out")


def test_an_english_only_checkpoint_takes_no_language_token(tmp_path, samples):
    export_artifact(write_tiny_checkpoint(tmp_path / "model", text_tokens=50256), tmp_path / "out")
    transcriber = Transcriber(tmp_path / "out")
    assert len(transcriber.manifest.special_tokens.build_sot_sequence("en")) == 2
    assert transcriber.transcribe(samples, vad=False, temperature=0).language == "en"
    with pytest.raises(InputError, match="'ko'"):
        transcriber.transcribe(samples, "ko")


def test_unlabelled_silence_falls_back_to_the_bundled_clips(fixed_text_checkpoint, tmp_path):
    soundfile.write(tmp_path / "silence.wav", np.zeros(16_000), 16_000)
    report = export_artifact(
        fixed_text_checkpoint, tmp_path / "out", calibration=tmp_path / "silence.wav"
    )
    assert report.synthetic_speech


def test_sherpa_rejects_a_named_unsupported_language_and_otherwise_excludes_it(
    fixed_text_checkpoint, tmp_path, caplog
):
    arguments = fixed_text_checkpoint, tmp_path / "out"
    with pytest.raises(InputError, match=r"sherpa-onnx cannot serve ko: .*6 tokens a second"):
        export_artifact(*arguments, languages=["en", "ko-KR"], target="sherpa-onnx")
    assert export_artifact(*arguments, target="sherpa-onnx").languages == ["en"]
    assert "Excluding ko, ja" in caplog.text


def test_a_language_near_the_token_cap_is_kept_with_a_warning(caplog):
    assert drop_unsupported_languages(["en", "cs"], SHERPA) == ["en", "cs"]
    assert "In cs, sherpa-onnx stops at 6 tokens a second" in caplog.text


def test_a_third_party_target_is_validated_and_keeps_users_files(fixed_text_checkpoint, tmp_path):
    output = tmp_path / "out"
    for _ in range(2):  # the second build replaces the first
        report = build_artifact(
            fixed_text_checkpoint, output, languages="en", preset="dense", target="optimum"
        )
    assert report.check.languages and inspect_artifact(output).target == "optimum"
    assert {path.name for path in tmp_path.iterdir()} == {"out", "out-report.html"}
    (output / "onnx" / "mine.onnx").touch()
    with pytest.raises(InputError, match=r"onnx/mine\.onnx, which is not part"):
        export_artifact(fixed_text_checkpoint, output, target="optimum")
