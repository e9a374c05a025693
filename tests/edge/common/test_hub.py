"""Hub names, download errors and client settings. No test makes a request."""

import logging
import os
from types import SimpleNamespace

import pytest
from huggingface_hub import constants, errors
from huggingface_hub.utils import _headers, _xet, are_progress_bars_disabled, build_hf_headers

from phoneprune_edge.common import hub
from phoneprune_edge.model.loading import load_model
from phoneprune_runtime import InputError


@pytest.fixture(autouse=True)
def isolate_downloads(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    yield
    hub.download_snapshot.cache_clear()


def create_http_error(error_type, status):
    response = SimpleNamespace(status_code=status, headers={}, request=None)
    return error_type(f"{status} Client Error.\n\nDetails.", response=response)


def create_cache_miss(cause):
    error = errors.LocalEntryNotFoundError("Cannot find an appropriate cached snapshot folder")
    error.__cause__ = cause
    return error


def mock_download_failure(monkeypatch, error):
    def raise_error(*_, **__):
        raise error

    monkeypatch.setattr(hub, "snapshot_download", raise_error)


def test_a_hub_name_loads_beside_a_directory_named_after_its_owner(
    tiny_checkpoint, tmp_path, monkeypatch
):
    (tmp_path / "owner" / "output").mkdir(parents=True)
    monkeypatch.setattr(hub, "snapshot_download", lambda *_, **__: tiny_checkpoint)
    assert load_model("owner/model").source == "owner/model"


@pytest.mark.parametrize(
    ("error", "message"),
    [
        (create_http_error(errors.GatedRepoError, 401), "gated model: request access.*HF_TOKEN"),
        (create_http_error(errors.RepositoryNotFoundError, 401), "spelling.*private.*HF_TOKEN"),
        (create_http_error(errors.HfHubHTTPError, 401), "rejected the access token"),
        (create_cache_miss(create_http_error(errors.HfHubHTTPError, 503)), "503: try again"),
        (create_cache_miss(errors.OfflineModeIsEnabled()), "HF_HUB_OFFLINE is set"),
        (create_cache_miss(OSError("no route")), r"cannot be reached \(no route\).*network"),
    ],
)
def test_a_failed_download_reports_its_cause_and_remedy(monkeypatch, error, message):
    mock_download_failure(monkeypatch, error)
    with pytest.raises(InputError, match=message) as raised:
        load_model("owner/model")
    assert "Client Error" not in str(raised.value)


@pytest.mark.parametrize("path", ["models/typo", "./models/typo", "models/run/typo", "typo"])
def test_a_mistyped_path_is_reported_as_missing(tmp_path, monkeypatch, path):
    (tmp_path / "models").mkdir()
    mock_download_failure(monkeypatch, create_http_error(errors.RepositoryNotFoundError, 401))
    with pytest.raises(InputError, match=f"^{path} does not exist"):
        load_model(path)


@pytest.fixture
def enable_telemetry(monkeypatch):
    """Put the client in its state after an import without any opt-out variable."""
    monkeypatch.delenv("HF_HUB_DISABLE_TELEMETRY", raising=False)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", False)
    monkeypatch.setattr(_headers, "detect_agent", lambda: "mock")  # it would fetch a registry


def get_user_agent_keys():
    user_agent = build_hf_headers(token=False)["user-agent"]
    return {field.partition("/")[0] for field in user_agent.split("; ")}


@pytest.mark.usefixtures("enable_telemetry")
def test_a_download_sends_no_extended_user_agent(tmp_path, monkeypatch):
    sent_keys = set()

    def record_user_agent(*_, **__):
        sent_keys.update(get_user_agent_keys())
        return tmp_path

    monkeypatch.setattr(hub, "snapshot_download", record_user_agent)
    hub.download_snapshot("owner/model", "config.json")
    assert sent_keys == {"unknown", "hf_hub", "python"}
    assert get_user_agent_keys() == sent_keys | {"torch", "agent"}


@pytest.mark.usefixtures("enable_telemetry")
def test_telemetry_is_disabled_in_the_context_and_restored_after_an_error():
    application_holder = _xet._GLOBAL_XET_HOLDER
    with pytest.raises(OSError, match="mock"), hub.configure_hub_client():
        assert constants.HF_HUB_DISABLE_TELEMETRY
        assert os.environ["HF_HUB_DISABLE_TELEMETRY"] == "1"
        assert _xet._GLOBAL_XET_HOLDER is not application_holder
        raise OSError("mock")
    assert not constants.HF_HUB_DISABLE_TELEMETRY
    assert "HF_HUB_DISABLE_TELEMETRY" not in os.environ
    assert _xet._GLOBAL_XET_HOLDER is application_holder


@pytest.mark.parametrize(("level", "is_disabled"), [(logging.INFO, False), (logging.WARNING, True)])
def test_download_bars_follow_the_log_level(caplog, level, is_disabled):
    caplog.set_level(level, "phoneprune_edge")
    with hub.configure_hub_client():
        assert are_progress_bars_disabled() == is_disabled
    assert not are_progress_bars_disabled()
