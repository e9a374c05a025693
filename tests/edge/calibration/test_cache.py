"""Storing, repairing and evicting cached calibration statistics."""

from dataclasses import asdict, dataclass
from unittest.mock import Mock

import pytest
import torch
from torch import Tensor

from phoneprune_edge.calibration import cache
from phoneprune_edge.calibration.cache import StatisticsCache, open_cache


@dataclass(frozen=True)
class InnerRecord:
    values: Tensor
    optional: Tensor | None


@dataclass(frozen=True)
class OuterRecord:
    complete: InnerRecord
    partial: InnerRecord
    scalar: Tensor


RECORD = OuterRecord(
    complete=InnerRecord(torch.arange(6.0).view(2, 3).T, torch.ones(2).half()),  # not contiguous
    partial=InnerRecord(torch.arange(3), optional=None),
    scalar=torch.tensor(0.5),
)
DAMAGES = {
    "truncated": lambda path: path.write_bytes(path.read_bytes()[:-8]),
    "overwritten": lambda path: path.write_bytes(path.read_bytes()[:-1] + b"\xff"),
    "deleted": lambda path: path.unlink(),
}


def load_record(directory, compute):
    """Read through a new cache object, as a later run does."""
    store = StatisticsCache(directory).get_or_compute_tensors("entry", compute)
    return store.load("encoder.up", OuterRecord, "cpu")


def test_a_nested_record_round_trips_and_is_computed_once(tmp_path):
    compute = Mock(return_value=[("encoder.up", RECORD)])
    for _ in range(2):
        record = load_record(tmp_path, compute)
        assert isinstance(record.partial, InnerRecord) and record.partial.optional is None
        torch.testing.assert_close(asdict(record), asdict(RECORD), rtol=0, atol=0)
    assert compute.call_count == 1


@pytest.mark.parametrize("damage", DAMAGES)
@pytest.mark.parametrize("file_name", ["encoder.up", "measurement.json"])
def test_a_damaged_tensor_entry_is_recomputed(tmp_path, damage, file_name):
    compute = Mock(return_value=[("encoder.up", RECORD)])
    load_record(tmp_path, compute)
    DAMAGES[damage](tmp_path / "entry" / file_name)
    record = load_record(tmp_path, compute)
    torch.testing.assert_close(asdict(record), asdict(RECORD), rtol=0, atol=0)
    assert compute.call_count == 2


def test_a_json_entry_is_reused_until_it_is_damaged(tmp_path):
    compute = Mock(side_effect=[[1], [2]])
    assert StatisticsCache(tmp_path).get_or_compute_json("entry", compute) == [1]
    assert StatisticsCache(tmp_path).get_or_compute_json("entry", compute) == [1]
    (tmp_path / "entry" / "value").write_text("[7]")
    assert StatisticsCache(tmp_path).get_or_compute_json("entry", compute) == [2]


def test_eviction_removes_the_oldest_run_that_is_not_locked(tmp_path, monkeypatch):
    monkeypatch.setenv("PHONEPRUNE_CACHE", str(tmp_path))
    monkeypatch.setattr(cache, "_MAX_EARLIER_RUN_BYTES", 1500)
    with open_cache("locked") as locked_cache:
        locked_cache.get_or_compute_json("text", lambda: "x" * 1000)
        directories = [locked_cache.directory]
        for key in "abc":
            with open_cache(key) as later_cache:
                later_cache.get_or_compute_json("text", lambda: "x" * 1000)
                directories.append(later_cache.directory)
        assert [directory.exists() for directory in directories] == [True, False, True, True]
