"""The `prune_checkpoint` workflow."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest

from phoneprune_edge import InputError, PruningReport, export_artifact, prune_checkpoint
from phoneprune_edge.calibration import data, examples
from phoneprune_edge.calibration import statistics as statistics_module
from phoneprune_edge.calibration.unsupported_languages import load_foreign_speech
from phoneprune_edge.conversion.baseline import BaselineModel
from phoneprune_edge.model.whisper import Whisper
from phoneprune_export.checkpoint_storage import load_checkpoint
from tests.tiny_models import write_tiny_corpus

pytestmark = pytest.mark.slow

OPTIONS = {"sparsity": 0.6, "triplets": 6}


@dataclass(frozen=True)
class PruningRun:
    corpus: Path
    cache_directory: Path
    output_directory: Path
    report: PruningReport


@pytest.fixture(scope="module")
def first_run(tiny_checkpoint, tmp_path_factory):
    """A run on two clips with an empty cache. Its patches last until the end of the module."""
    root = tmp_path_factory.mktemp("first-run")
    corpus = write_tiny_corpus(root / "corpus", 2)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PHONEPRUNE_CACHE", str(root / "cache"))
        patch.setattr(data, "_MIN_MINUTES", 0)
        patch.setattr(examples, "load_foreign_speech", lambda: load_foreign_speech()[:2])
        report = prune_checkpoint(tiny_checkpoint, root / "pruned", calibration=corpus, **OPTIONS)
        yield PruningRun(corpus, root / "cache", root / "pruned", report)


def test_a_pruned_checkpoint_stores_its_masks_and_report(first_run, checkpoint):
    pruned = load_checkpoint(first_run.output_directory)
    assert first_run.report.triplets.count == 6
    assert PruningReport.from_dict(pruned.pruning_metadata) == first_run.report
    assert pruned.languages == ["en"] and "timestamps" in pruned.pruning_metadata["covers"]
    layer_names = Whisper(checkpoint).get_linear_layers()
    assert set(pruned.masks) == {f"{name}.weight" for name in layer_names}
    for name, mask in pruned.masks.items():
        np.testing.assert_array_equal(pruned.weights[name] != 0, mask)


def test_a_pruned_checkpoint_exports_for_its_own_languages_only(first_run, tmp_path):
    assert export_artifact(first_run.output_directory, tmp_path / "out").languages == ["en"]
    with pytest.raises(InputError, match="'ko'; it has en"):
        export_artifact(first_run.output_directory, tmp_path / "out", languages=["ko"])


def test_a_pruned_checkpoint_cannot_be_pruned_again(first_run, tmp_path):
    with pytest.raises(InputError, match="already pruned"):
        prune_checkpoint(first_run.output_directory, tmp_path / "out", calibration=first_run.corpus)


def test_another_sparsity_and_gamma_reuse_the_cached_statistics(
    first_run, tiny_checkpoint, tmp_path, monkeypatch
):
    monkeypatch.setattr(BaselineModel, "create_transcriber", None)
    for name in ("compute_kfac_factors", "compute_focus_scores", "align_utterances"):
        monkeypatch.setattr(statistics_module, name, None)
    options = OPTIONS | {"sparsity": 0.3, "gamma": 1}
    report = prune_checkpoint(
        tiny_checkpoint, tmp_path / "out", calibration=first_run.corpus, **options
    )
    assert report.sparsity == pytest.approx(0.3, abs=0.002) and report.gamma == 1


def test_a_damaged_cache_entry_is_recomputed_to_the_same_weights(
    first_run, tiny_checkpoint, tmp_path
):
    next(first_run.cache_directory.rglob("kfac/*.up")).write_bytes(b"damaged")
    prune_checkpoint(tiny_checkpoint, tmp_path / "out", calibration=first_run.corpus, **OPTIONS)
    expected = load_checkpoint(first_run.output_directory).weights
    np.testing.assert_equal(load_checkpoint(tmp_path / "out").weights, expected)
