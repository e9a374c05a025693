import os

from phoneprune_edge.model.whisper import Whisper


def test_creating_a_model_limits_only_the_caches_that_the_user_has_not(checkpoint, monkeypatch):
    monkeypatch.setenv("LRU_CACHE_CAPACITY", "7")
    monkeypatch.delenv("ONEDNN_PRIMITIVE_CACHE_CAPACITY", raising=False)
    Whisper(checkpoint)
    assert os.environ["LRU_CACHE_CAPACITY"] == "7"
    assert os.environ["ONEDNN_PRIMITIVE_CACHE_CAPACITY"] == "192"
