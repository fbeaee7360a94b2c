"""From one name to the checkpoints that it stands for, where there is one for each layer."""

import glob
import re
from dataclasses import replace
from pathlib import Path

from sae_pipeline.engine.hub.errors import explained
from sae_pipeline.engine.hub.layouts import SET_CONFIG, is_transcoder_set, read_if_present, without_file
from sae_pipeline.engine.hub.urls import SAELENS, HubUrl
from sae_pipeline.errors import ConfigError


def set_config(location: str) -> dict[str, object]:
    """Empty, unless the location is one of circuit-tracer's sets."""
    if location.startswith(SAELENS):
        return {}
    url = HubUrl.parse(location, location)
    folder = url.fetch([Path(url.folder, SET_CONFIG)], url.revision) / url.folder if url else Path(location)
    return read_if_present(folder.expanduser() / SET_CONFIG) if is_transcoder_set(folder.expanduser()) else {}


def members_of(location: str) -> list[str]:
    """Those of a circuit-tracer set, of a name in a store, or of a pattern with `*`. Else the location itself."""
    location = without_file(location).rstrip("/")
    config = set_config(location) if "*" not in location else {}
    listed = config.get("transcoders")
    if isinstance(listed, list):
        return [f"{location}/layer_{layer}" for layer in range(len(listed))]
    if config:
        return _matching(f"{location}/layer_*.safetensors")
    if "*" in location:
        return _matching(location)
    path = Path(location).expanduser()
    by_layer = sorted(map(str, path.parent.glob(f"{glob.escape(path.name)}__layer*")))
    return by_layer if by_layer and not path.exists() else [location]


def _matching(pattern: str) -> list[str]:
    url = HubUrl.parse(pattern, pattern)
    if pattern.startswith(SAELENS):
        raise ConfigError(f"{pattern}: give a list with the name of each layer's transcoder.")
    if url:
        start = str(replace(url, folder=""))
        wanted = re.escape(url.folder).replace(r"\*", "[^/]*")
        names = {without_file(f"{start}/{file}") for file in _files_of(url)}
        found = [name for name in names if re.fullmatch(wanted, name.removeprefix(f"{start}/"))]
    else:
        found = glob.glob("*".join(map(glob.escape, str(Path(pattern).expanduser()).split("*"))))
    if not found:
        raise ConfigError(f"{pattern} matches no checkpoint. Correct it.")
    return sorted(found)


def _files_of(url: HubUrl) -> list[str]:
    from huggingface_hub import HfApi

    try:
        return HfApi().list_repo_files(url.repository, revision=url.revision)
    except Exception as error:  # the HTTP client has its own kinds
        why = explained(error, url.repository, "Check the URL and the network.")
        raise ConfigError(f"The hub did not list {url.repository}: {why}") from error
