"""Stores in which a release made wrong rows, each beside the SAE `sound`, whose rows are right.

Every SAE is named after its fault. Run this with that release's package first on the path:

    python -P -m sae_pipeline_tests.releases.freezing_faults 1 sae_pipeline_tests/releases/faults-1.tar.xz
"""

import json
import sys
import tempfile
from pathlib import Path

import numpy as np
import yaml
from tokenizers import AddedToken

import sae_pipeline
from sae_pipeline_tests.models import zoo
from sae_pipeline_tests.releases.archives import pack
from testbed import tiny

SAE = {"latents": 16, "k": 2, "rows": 256, "batch_size": 32}
LANGUAGE = {"model": "gpt2", "sites": {"x": "transformer.h.0"}}
OFFSET_MODEL = """
from torch import nn


class Offset(nn.Embedding):
    def forward(self, ids):
        return super().forward(ids) + 4000


def build():
    return nn.Sequential(Offset(400, 8))
"""


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)


def lines(seeds):
    return [tiny.prose(seed, 1).strip() for seed in seeds]


def records(texts):
    return "".join(json.dumps({"text": text}) + "\n" for text in texts)


def text(path, **keys):
    return {"kind": "text", "path": path, "tokenizer": "gpt2", "context": 16, **keys}


def first_release(root):
    """The dataset and the set of each fault."""
    tiny.write_images(root / "pictures/train", range(8), size=(8, 8))
    tiny.write_images(root / "pictures/val", range(8, 12), size=(8, 8))
    write(root / "card/README.md", "A card.")
    write(root / "card/data.jsonl", records(lines(range(12))))
    write(root / "bos.jsonl", records(f"<|endoftext|>{line}" for line in lines(range(12))))
    write(root / "sheet.csv", "id,text\n" + "".join(f"{at},{line}\n" for at, line in enumerate(lines(range(12)))))
    write(root / "prompts.txt", "\n".join(lines(range(6))))
    zoo.save_joint_transformer(root / "flux", "flux")
    return {
        "val_pictures": (
            {"kind": "images", "path": "pictures", "resolutions": [8]},
            {"model": "pixels", "patch_size": 2, "sites": {"x": "patches"}},
        ),
        "readme": (text("card"), LANGUAGE),
        "two_bos": (text("bos.jsonl"), LANGUAGE),
        "sheet_as_text": (text("sheet.csv", val_fraction=0), LANGUAGE),
        "text_stream": (
            {"kind": "prompts", "path": "prompts.txt"},
            {"model": "flux", "inference_steps": 1, "sites": {"x": "transformer_blocks.0"}},
        ),
    }


def second_release(root):
    write(root / "splits/train.jsonl", records(lines(range(12))))
    write(root / "splits/test.jsonl", records(lines(range(12, 16))))
    write(root / "noted/notes.txt", tiny.prose(0, 400))
    write(root / "noted/data.csv", "text\n" + "\n".join(lines(range(12))))
    quoted = [f'"{line}' if at == 3 else f'{line}"' if at == 6 else line for at, line in enumerate(lines(range(12)))]
    write(root / "quote.tsv", "id\ttext\n" + "".join(f"{at}\t{line}\n" for at, line in enumerate(quoted)))
    write(root / "all.jsonl", records(lines(range(12))))
    write(root / "copies.jsonl", records(f"{line}\n" for line in lines(range(4))))
    thinking = tiny.CHAT_TEMPLATE.replace("{{ turn.content", "{{ turn.reasoning_content or '' }}{{ turn.content")
    tiny.save_chat_model(root / "thinker", thinking)
    chats = [tiny.conversation(seed) for seed in range(8)]
    for chat, thought in zip(chats, lines(range(8)), strict=True):
        chat[-1]["reasoning_content"] = thought[:20]
    write(root / "chat.json", json.dumps([{"messages": chat} for chat in chats]))
    tokenizer = tiny.save_chat_model(root / "qwen")
    tokenizer.bos_token = None
    tokenizer.eos_token = AddedToken("<|done|>", special=True)
    tokenizer.save_pretrained(root / "qwen")
    write(root / "offset.py", OFFSET_MODEL)
    tiny.write_images(root / "pictures", range(6), size=(32, 32))
    settings = tiny.save_dino(root / "dino") / "preprocessor_config.json"
    settings.write_text(json.dumps(json.loads(settings.read_text()) | {"rescale_factor": 1 / 127.5}))
    np.save(root / "twice.npy", np.tile(tiny.planted_rows(300, width=8, features=16)[0], (2, 1)))
    return {
        "test_split": (text("splits"), LANGUAGE),
        "note_alone": (text("noted", val_fraction=0), LANGUAGE),
        "stray_quote": (text("quote.tsv"), LANGUAGE),
        "copies": (text("all.jsonl", val_path="copies.jsonl"), LANGUAGE),
        "reasoning": (
            {"kind": "chat", "path": "chat.json", "context": 96},
            LANGUAGE | {"model": "thinker", "roles": "assistant"},
        ),
        "start_token": (text("all.jsonl", tokenizer="qwen"), LANGUAGE | {"model": "qwen"}),
        "rounded": (text("all.jsonl"), {"model": "offset:build", "sites": {"x": "0"}}),
        "rescaled": (
            {"kind": "images", "path": "pictures", "resolutions": [32]},
            {"model": "dino", "sites": {"x": "encoder.layer.0"}},
        ),
        "rows_twice": (None, {"arrays": {"x": "twice.npy"}, "val_fraction": 0.3}),
    }


def freeze(release, archive):
    with tempfile.TemporaryDirectory() as scratch:
        root = Path(scratch)
        tiny.save_gpt2(root / "gpt2", width=8)
        tiny.write_texts(root / "text", range(6), size=200)
        faults = {"1": first_release, "2": second_release}[release](root) | {"sound": (text("text"), LANGUAGE)}
        project = {"datasets": {}, "activations": {}, "saes": {}}
        for name, (dataset, rows) in faults.items():
            if dataset:
                project["datasets"][f"{name}_data"] = dataset
                rows = rows | {"dataset": f"{name}_data"}
            project["activations"][name] = rows
            project["saes"][name] = {"data": f"{name}/x", **SAE}
        (root / "sae.yaml").write_text(yaml.safe_dump(json.loads(json.dumps(project)), sort_keys=False))
        sae_pipeline.build(root / "sae.yaml", [f"*saes/{name}" for name in faults])
        pack(root, archive)


if __name__ == "__main__":
    freeze(*sys.argv[1:])
