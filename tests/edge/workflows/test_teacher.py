"""Distillation from a teacher, through `build`, `prune` and their functions."""

import json

import pytest

from phoneprune_edge import InputError, export_artifact, inspect_artifact, prune_checkpoint
from phoneprune_edge.workflows.arguments import parse_pruning_config
from phoneprune_export.checkpoint_storage import load_checkpoint
from phoneprune_export.targets import TARGETS
from phoneprune_export.weight_names import EMBEDDING
from phoneprune_runtime import Transcriber
from tests.edge.invocation import invoke_main
from tests.tiny_models import TRANSCRIPT, write_tiny_checkpoint

pytestmark = pytest.mark.usefixtures("quick_pipeline")


@pytest.fixture(scope="module")
def teacher(tmp_path_factory):
    """As large-v3 does, it has a larger width, more mel bins and one more language."""
    return write_tiny_checkpoint(
        tmp_path_factory.mktemp("teacher"),
        languages=("en", "ko", "ja", "yue"),
        fixed_text=TRANSCRIPT,
        d_model=48,
        num_mel_bins=128,
    )


def test_a_teacher_implies_two_epochs():
    defaults = dict.fromkeys(("sparsity", "method", "gamma", "triplets", "recovery"))
    config = parse_pruning_config(**defaults, teacher="large", contrasts=())
    assert (config.teacher, config.distillation_epochs) == ("large", 2)


def test_build_distills_from_a_teacher_and_its_checkpoint_exports_to_every_target(
    fixed_text_checkpoint, teacher, short_corpus, samples, tmp_path, capsys
):
    options = (
        "--calibration",
        short_corpus,
        "--triplets",
        3,
        "--teacher",
        teacher,
        "--recovery",
        0.5,
    )
    options += "--target", "web", "--keep-checkpoint", tmp_path / "kept"
    result = invoke_main(capsys, "build", fixed_text_checkpoint, "-o", tmp_path / "web", *options)
    assert f"0.5 distillation epochs from {teacher.name}" in result.get_output()
    assert sorted(path.name for path in tmp_path.iterdir()) == ["kept", "web", "web-report.html"]
    assert inspect_artifact(tmp_path / "web").pruning.teacher == teacher.name
    tensors = load_checkpoint(tmp_path / "kept").quantized_tensors
    assert EMBEDDING in tensors and all(tensor.is_variable_rate for tensor in tensors.values())

    for name, target in TARGETS.items():
        output = tmp_path / name
        if name != "web":
            report = export_artifact(
                tmp_path / "kept", output, calibration=short_corpus, target=name
            )
            assert report.agreement.divergence < 0.01
        assert (output / "weights.gz").exists() == target.supports_compressed_weights
        if target.has_native_interface:
            assert Transcriber(output).transcribe(samples).text == TRANSCRIPT


def test_prune_accepts_the_source_as_its_teacher(
    fixed_text_checkpoint, short_corpus, tmp_path, capsys
):
    """Both models then lock the same statistics cache."""
    model = fixed_text_checkpoint
    options = "--calibration", short_corpus, "--method", "l1", "--recovery", 0.5, "--json"
    result = invoke_main(
        capsys, "prune", model, "-o", tmp_path / "out", "--teacher", model, *options
    )
    report = json.loads(result.get_output())
    assert (report["teacher"], report["recovery_passes"]) == (model.name, 0.5)
    assert load_checkpoint(tmp_path / "out").pruning_metadata == report


@pytest.mark.parametrize("command", ["build", "prune"])
def test_a_missing_teacher_gives_one_error_line(
    fixed_text_checkpoint, short_corpus, tmp_path, capsys, command
):
    options = (
        "-o",
        tmp_path / "out",
        "--calibration",
        short_corpus,
        "--teacher",
        tmp_path / "missing",
    )
    result = invoke_main(capsys, command, fixed_text_checkpoint, *options)
    assert result.status != 0 and result.stdout == "" and "Traceback" not in result.stderr
    assert f"{tmp_path / 'missing'} does not exist" in result.get_error_line()
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"text_tokens": 260}, "has other text tokens"),
        ({"languages": ["de", "ko"]}, "does not support en"),
        ({"timestamps": False}, "has no timestamp tokens"),
        ({"max_target_positions": 12}, "has max_target_positions 12, but .* has 40"),
    ],
)
def test_an_incompatible_teacher_is_an_input_error(
    fixed_text_checkpoint, short_corpus, tmp_path, options, message
):
    teacher = write_tiny_checkpoint(tmp_path / "teacher", fixed_text=TRANSCRIPT, **options)
    with pytest.raises(InputError, match=f"^the teacher .* {message}"):
        prune_checkpoint(
            fixed_text_checkpoint,
            tmp_path / "out",
            calibration=short_corpus,
            teacher=teacher,
            method="l1",
        )
    assert list(tmp_path.iterdir()) == [teacher]
