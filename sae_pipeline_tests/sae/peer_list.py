"""Run by the peers' Python: opens each name in `names.json` with SAELens and with us, and writes `found.json`."""

import json
import sys
from collections import Counter
from pathlib import Path

import torch
from sae_lens import SAE
from sae_lens.loading.pretrained_saes_directory import get_pretrained_saes_directory

from sae_pipeline import PipelineError, load_sae
from sae_pipeline.dictionary.formats.saelens_list import why_refused


def compared(name):
    try:
        ours = load_sae(f"saelens:{name}")
    except PipelineError as error:
        return {"refused": str(error)}
    theirs = SAE.from_pretrained(*name.split("/", 1))
    theirs.turn_off_forward_pass_hook_z_reshaping()
    x = torch.randn(64, 32, generator=torch.Generator().manual_seed(0)) + 0.5
    pairs = [(ours.encode(x), theirs.encode(x)), (ours(x), theirs(x))]
    return ours.metadata["foreign"] | {"errors": [float((a - b).norm() / b.norm()) for a, b in pairs]}


def main(root):
    releases = get_pretrained_saes_directory()
    for release in releases.values():  # some loaders have the real sizes written into them
        release.config_overrides = (release.config_overrides or {}) | {"d_in": 32, "d_sae": 64}
        if "transcoder" in release.release:
            release.config_overrides["d_out"] = 32
    found = {name: compared(name) for name in json.loads((root / "names.json").read_text())}
    entries = [(release, sae_id) for release in releases.values() for sae_id in release.saes_map]
    found["loaders"] = {name: release.conversion_func for name, release in releases.items()}
    found["verdicts"] = Counter(why_refused(*entry) or "opens" for entry in entries)
    (root / "found.json").write_text(json.dumps(found))


if __name__ == "__main__":
    with torch.no_grad():
        main(Path(sys.argv[1]))
