from contextlib import nullcontext
from types import SimpleNamespace

import huggingface_hub
import pytest

from sae_pipeline import pretrained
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
