"""A small project with every stored format, frozen with what its readers gave.

When a release brings a new format, add its archive, and leave the earlier ones as they are:

    python -m sae_pipeline_tests.releases.freezing sae_pipeline_tests/releases/NAME.tar.xz
"""

import json
import sys
import tarfile
import tempfile
from contextlib import suppress
from pathlib import Path
from unittest import mock

import numpy as np
import pandas as pd
import torch
import webdataset
from pyarrow import parquet
from safetensors.torch import save_file
from typer.testing import CliRunner

from sae_pipeline import ShardLoader, TextLoader, load_sae, open_activations, open_dataset, open_features, trace
from sae_pipeline.cli import app
from sae_pipeline.config.architectures import ARCHITECTURES
from sae_pipeline.dictionary.training.step import Trainer
from sae_pipeline.engine.store import durable
from sae_pipeline_tests.releases.archives import pack
from sae_pipeline_tests.sae.foreign_files import tensors, write_saelens
from testbed import tiny
from testbed.workbench import Workbench

_SAE = {"latents": 32, "k": 3, "rows": 1280, "batch_size": 32, "eval_items": 2, "report_rows": 64}
_SAE["labels"] = {"embedder": "embedder"}


def readings(store):
    """What the public readers give, by name."""
    found = {}
    for split in ("train", "val"):
        found[f"text {split}"] = torch.cat(list(open_dataset(store / "datasets/text", split)))
        found[f"images {split}"] = torch.stack([item[8] for item in open_dataset(store / "datasets/images", split)])
        for path in sorted(store.glob("memmaps/*/*")):
            rows, name = open_activations(path, split), f"{path.relative_to(store)} {split}"
            origins = "".join(f"{each.path} {each.item} {each.position}" for each in map(rows.origin, (0, -1)))
            found |= {name: rows[:8], f"{name} sum": rows[:].double().sum(0), f"{name} mean": rows.stats.mean}
            found[f"{name} origins"] = torch.tensor(list(origins.encode()))
    for name in ("chat", "packed") if (store / "datasets/chat").exists() else ():
        data = open_dataset(store / "datasets" / name)
        found[name] = torch.cat([item.flatten() if name == "chat" else item[8].flatten() for item in data])
        found[f"{name} labels"] = torch.tensor(list(str([data.origin(at).label for at in range(len(data))]).encode()))
    for name in ("lm", "tars"):
        found[f"shards/{name}"] = torch.cat(list(ShardLoader(store / "shards" / name))).double().sum(0)
    for path in sorted([*store.glob("saes/*"), *store.glob("saes/*/checkpoints/*")]):
        sae, name = load_sae(path), str(path.relative_to(store))
        rows = [open_activations(store / "memmaps" / site, "val")[:8] for site in sae.metadata["sources"]]
        x = torch.stack(rows, 1) if path.name == "diff" else rows[0]
        if path.name == "clt":
            x = torch.stack([open_activations(store / f"memmaps/mlps/x_{at}", "val")[:8] for at in range(3)], 1)
        found |= {f"{name} codes": sae.encode(x), f"{name} reconstruction": sae(x)}
    for path in store.glob("features/*"):
        features = [each for each in open_features(path) if each.density]
        facts = [(f.number, f.id, f.label, f.note, f.status, f.owner, f.examples[0].text) for f in features]
        found[f"features/{path.name}"] = torch.tensor(list(json.dumps(facts).encode()))
        found[f"features/{path.name} densities"] = torch.tensor([each.density for each in features])
        if (store / "labels" / path.name / "meanings.safetensors").exists():
            found[f"features/{path.name} steers"] = torch.tensor([each.steers or 0.0 for each in features])
            found[f"features/{path.name} found"] = torch.tensor(
                [each.number for each in open_features(path).search("sorrow")]
            )
    if (store / "circuits/why").exists():
        graph = trace(store / "saes/clt", "kalo mine")
        stored = durable.read_json(store / "circuits/why/metrics.json")
        found["circuit"] = torch.tensor([graph.replacement, graph.completeness, stored["replacement"]])
        found["findings"] = torch.tensor(parquet.read_table(store / "studies/side/findings.parquet")["p"].to_pylist())
        pooled = open_activations(store / "memmaps/reviews_lm/pooled", "train")
        found["records"] = torch.tensor([pooled.origin(at).record for at in range(len(pooled))])
    with load_sae(store / "saes/text").attach() as attached:
        found["attached"] = attached.codes("kalo mine")
    loader = TextLoader(store / "datasets/text", batch_size=2)
    loader.load_state_dict(durable.read_json(store.parent / "loader.json"))
    found["resumed text"] = next(iter(loader))
    return {name: tensor.clone().contiguous() for name, tensor in found.items()}


def _write_inputs(root):
    tiny.write_texts(root / "text", range(6), size=200)
    tiny.write_images(root / "images", range(8), size=(8, 8))
    tiny.save_gpt2(root / "gpt2", width=8)
    tiny.save_embedder(root / "embedder")
    (root / "gpt2/eval_results.json").write_text('{"loss": 1.5}')
    (root / "sheet.csv").write_text("id,text\n" + "".join(f"{at},{tiny.prose(at, 1)}" for at in range(24)))
    (root / "book.txt").write_text(tiny.prose(99, 120_000))
    tiny.save_chat_model(root / "chatty")
    (root / "chat.json").write_text(json.dumps([{"messages": tiny.conversation(seed)} for seed in range(8)]))
    with tarfile.open(root / "packed.tar", "w") as packed:
        packed.add(root / "images", ".", filter=lambda info: info.replace(uid=0, gid=0, uname="", gname="", deep=False))
    pd.DataFrame(tiny.reviews(160)).to_csv(root / "reviews.csv", index=False)
    tiny.as_sentence_embedder(tiny.save_embedder(root / "sentences", layers=1))
    write_saelens(root / "theirs", tensors(8, 16), normalize_activations="constant_norm_rescale")
    rows = tiny.planted_rows(256, width=8, features=16)[0]
    np.save(root / "rows.npy", rows)
    (root / "run").mkdir()
    with (root / "run/acts.tar").open("wb") as file, webdataset.TarWriter(file, user="sae", group="sae") as tar:
        for number, part in enumerate(np.split(rows, 8)):
            tar.write({"__key__": str(number), "acts.npy": part})


def _build(bench):
    held_out = {"val_fraction": 0.3}
    stream = {"cache": False, "sample_rows": 32, "round_rows": 128, "sites": {"resid": "transformer.h.*"}}
    bench.settings = {
        "datasets": {
            "text": {"kind": "text", "path": "text", "tokenizer": "gpt2", "context": 16, **held_out},
            "images": {"kind": "images", "path": "images", "resolutions": [8], **held_out},
            "packed": {"kind": "images", "path": "packed.tar", "resolutions": [8], "max_items": 6, **held_out},
            "chat": {"kind": "chat", "path": "chat.json", "context": 64, **held_out},
        },
        "activations": {
            "lm": {"dataset": "text", "model": "gpt2", "sites": {"resid": "transformer.h.1"}},
            "px": {"dataset": "images", "model": "pixels", "patch_size": 2, "keep_shards": False, "dtype": "bfloat16"},
            "streamed": {"dataset": "chat", "model": "chatty", "roles": "assistant", "layers": 1, **stream},
            "tars": {"shards": ["run"], "sites": {"x": {"member": "acts.npy"}}, **held_out},
            "array": {"arrays": {"x": "rows.npy"}, **held_out},
        },
        "saes": {"text": {"data": "lm/resid", "checkpoint_every": 30, **_SAE}},
    }
    sites = {"x": {"module": "transformer.h.1.mlp", "signal": "input"}, "y": "transformer.h.1.mlp"}
    bench.settings["activations"]["mlp"] = {"dataset": "text", "model": "gpt2", "sites": sites}
    bench.settings["saes"] |= {
        "living": {"data": "lm/resid", "on_new_data": "continue", **_SAE},
        "transcoder": {"data": "mlp/x", "target": "mlp/y", "skip": True, **_SAE},
        "diff": {"crosscode": ["lm/resid", "mlp/y"], **_SAE},
    }
    bench.build()
    (bench.root / "living.labels.yaml").write_text("3: {label: a name of my own, note: and a note}\n4: grief\n")
    bench.build()
    tiny.write_texts(bench.root / "text", range(6, 9), size=200)
    bench.build()
    CliRunner().invoke(app, ["keep", "living", "-p", str(bench.file)], catch_exceptions=False)
    _add_a_study_and_a_circuit(bench)
    bench.settings["saes"]["each"] = {"data": "array/x", "sweep": {"architecture": list(ARCHITECTURES)}, **_SAE}
    for name, data in {"sheet": {"path": "sheet.csv"}, "book": {"path": "book.txt", "max_tokens": 512}}.items():
        bench.settings["datasets"][name] = {"kind": "text", "context": 16, **data, **held_out}
        bench.settings["activations"][f"{name}_lm"] = bench.settings["activations"]["lm"] | {"dataset": name}
        bench.settings["saes"][name] = {"data": f"{name}_lm/resid", **_SAE}
    bench.build("saes")
    bench.settings["saes"]["unfinished"] = {"data": "streamed/resid_1", "checkpoint_every": 20, **_SAE}

    step = Trainer.step

    def interrupted(trainer, batches):
        if trainer.steps_done == 20:
            raise KeyboardInterrupt
        step(trainer, batches)

    with suppress(KeyboardInterrupt), mock.patch.object(Trainer, "step", interrupted):
        bench.build("saes")


def _add_a_study_and_a_circuit(bench):
    settings = bench.settings
    settings["datasets"]["reviews"] = {"kind": "text", "path": "reviews.csv", "context": 32, "val_fraction": 0.3}
    pooled = {"positions": "pooled", "sites": {"pooled": "encoder.layer.0"}}
    sites = {"x": {"module": "transformer.h.*.mlp", "signal": "input"}, "y": "transformer.h.*.mlp"}
    settings["activations"]["reviews_lm"] = {"dataset": "reviews", "model": "sentences", **pooled}
    settings["activations"]["mlps"] = {"dataset": "text", "model": "gpt2", "sites": sites, "layers": "0-2"}
    settings["saes"] |= {
        "topics": {"data": "reviews_lm/pooled", **_SAE},
        "clt": {"data": "mlps/x", "target": "mlps/y", "cross_layer": True, "skip": True, **_SAE, "latents": 8},
        "rescaling": {"data": "lm/resid", "checkpoint": "theirs", "labels": _SAE["labels"]},
    }
    settings["studies"] = {"side": {"sae": "topics", "by": "side"}}
    settings["circuits"] = {"why": {"transcoders": "clt", "prompt": "kalo mine"}}
    bench.build("circuits")


def freeze(archive):
    with tempfile.TemporaryDirectory() as scratch:
        bench = Workbench(Path(scratch))
        _write_inputs(bench.root)
        _build(bench)
        loader = TextLoader(bench.store / "datasets/text", batch_size=2)
        next(iter(loader))
        durable.write_json(bench.root / "loader.json", loader.state_dict())
        save_file(readings(bench.store), bench.root / "readings.safetensors")
        pack(bench.root, archive)


if __name__ == "__main__":
    freeze(sys.argv[1])
