from contextlib import nullcontext
from types import SimpleNamespace

import huggingface_hub
import pytest

from sae_pipeline.engine.hub import pretrained
from sae_pipeline.engine.hub.urls import HubAddress, HubUrl
from sae_pipeline.errors import ConfigError


def test_a_silent_hub_is_asked_once_a_minute_and_never_for_a_folder(monkeypatch, tmp_path):
    asked, clock = [], SimpleNamespace(monotonic=lambda: -120)

    def head(url, timeout):
        asked.append(url)
        raise TimeoutError

    def only_cached(location):
        loader = SimpleNamespace(from_pretrained=lambda *_, local_files_only, **__: local_files_only)
        return pretrained.Pretrained(location, None, "model").load(loader)

    monkeypatch.setattr(huggingface_hub, "get_session", lambda: SimpleNamespace(head=head))
    monkeypatch.setattr(pretrained, "time", clock)
    assert (only_cached(str(tmp_path)), len(asked)) == (False, 0)
    assert (only_cached("lab/a"), only_cached("lab/b"), len(asked)) == (True, True, 1)
    clock.monotonic = lambda: -60
    assert (only_cached("lab/a"), len(asked)) == (True, 2)


@pytest.mark.parametrize("status", [404, 400])
def test_only_a_404_means_that_a_file_is_absent(hub, status):
    hub.failure = lambda method, path: status
    with nullcontext() if status == 404 else pytest.raises(ConfigError, match=r"cannot get a\.json of lab/m"):
        assert pretrained.Pretrained("lab/m", None, "model").read_json("a.json") is None


@pytest.mark.parametrize("failure", ["gated", 401, 403])
@pytest.mark.parametrize("asked_for", ["model", "tokenizer", "checkpoint"])
def test_a_gated_repository_names_its_licence_page_and_the_login(hub, text_bench, failure, asked_for):
    hub.failure = lambda method, path: failure
    if asked_for == "checkpoint":
        text_bench.settings["saes"]["s"] = {"data": "lm/resid", "checkpoint": "hf://lab/m/layer1"}
    else:
        section, name = ("activations", "lm") if asked_for == "model" else ("datasets", "text")
        text_bench.settings[section][name][asked_for] = "lab/m"
    with pytest.raises(ConfigError, match=r"licence at https://huggingface\.co/lab/m, and then run `hf auth login`"):
        text_bench.build("saes")


def test_an_unreachable_hub_is_not_taken_for_a_missing_file(hub, monkeypatch):
    (hub.folder / hub.commit / "config.json").write_text("{}")
    model = pretrained.Pretrained("lab/m", None, "model")
    assert (model.read_json("config.json"), model.read_json("absent.json")) == ({}, None)
    monkeypatch.setattr(pretrained, "_hub_answers", lambda period: False)
    assert (model.read_json("config.json"), model.read_json("absent.json")) == ({}, None)
    with pytest.raises(ConfigError, match=r"cannot tell whether lab/m has scheduler_config\.json"):
        model.read_json("scheduler_config.json")


@pytest.mark.parametrize("revision", ["refs/pr/3", "refs%2Fpr%2F3"])
def test_a_pull_request_is_a_revision(revision):
    url = HubUrl.parse(f"hf://o/r@{revision}/x/y", "here")
    assert (url.repository, url.revision, url.folder) == ("o/r", "refs/pr/3", "x/y")
    assert HubAddress.parse(f"hf://datasets/o/r@{revision}/x/y") == ("dataset", "o/r", revision, "/x/y")
