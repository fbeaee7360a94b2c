"""The peers' own trainers from text to checkpoints, at their fastest settings. It runs in their environment.

Each gets a model that ends at the last layer that it needs, fused Adam, and bfloat16 where that is faster.
"""

import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import torch

from benchmarks import measuring
from benchmarks.measuring import Job
from benchmarks.rows import model_up_to

_CONTEXT = 128


def _inputs(job: Job) -> tuple[Any, Any, torch.Tensor]:
    """The model, its tokenizer, and the run's windows with a few to spare."""
    from transformers import AutoTokenizer

    wanted = (job["steps"] + 2) * job["batch_size"]
    tokenizer = AutoTokenizer.from_pretrained(job["model"])
    if "windows" in job:
        windows = torch.from_numpy(np.load(job["windows"]))
    else:
        text = "".join(path.read_text("utf-8-sig", "replace") for path in sorted(Path(job["text"]).rglob("*.txt")))
        pieces = [text[at : at + 4000] for at in range(0, min(5 * wanted, len(text)), 4000)]
        ids = [token for piece in tokenizer(pieces, verbose=False)["input_ids"] for token in piece]
        windows = torch.tensor(ids[:wanted]).view(-1, _CONTEXT)
    dtype = torch.bfloat16 if measuring.bfloat16_is_faster(job["device"]) else torch.float32
    model = model_up_to(job["model"], f"h.{max(job['layers'])}").to(job["device"], dtype)
    model.config.use_cache = False
    return model.requires_grad_(False), tokenizer, windows


def _fuse_adam() -> None:
    plain = torch.optim.Adam.__init__
    torch.optim.Adam.__init__ = lambda *arguments, **options: plain(*arguments, **options | {"fused": True})


def sparsify(job: Job) -> Job:
    from sparsify import SparseCoderConfig, TrainConfig, Trainer

    _fuse_adam()
    model, tokenizer, windows = _inputs(job)
    size = job["batch_size"] // _CONTEXT
    with tempfile.TemporaryDirectory() as scratch:
        options = {"batch_size": size, "optimizer": "adam", "init_seeds": job["seeds"], "log_to_wandb": False}
        options |= {"hookpoints": [f"h.{layer}" for layer in job["layers"]], "save_dir": scratch}
        if "out" in job:  # its checkpoint is judged, so it gets a tuned rate and a warm-up that fits the run
            options |= {"lr": job["lr"], "lr_warmup_steps": 2, "exclude_tokens": [tokenizer.bos_token_id]}
            options |= {"save_dir": str(Path(job["out"]).parent), "run_name": Path(job["out"]).name}
        config = TrainConfig(SparseCoderConfig(num_latents=job["latents"], k=job["k"]), **options)
        trainer = Trainer(config, [{"input_ids": ids} for ids in windows[: job["steps"] * size]], model)
        trainer.fit()
    return {"tokens": trainer.global_step * job["batch_size"]}


def saelens(job: Job) -> Job:
    from datasets import Dataset
    from sae_lens import LoggingConfig, MultiSAETrainingRunner, MultiSAETrainingRunnerConfig, TopKTrainingSAEConfig
    from sae_lens.load_model import HookedProxyLM

    _fuse_adam()
    model, tokenizer, windows = _inputs(job)
    device = job["device"]
    hooks = {f"{layer}-{seed}": f"h.{layer}" for layer in job["layers"] for seed in job["seeds"]}
    shape = {"k": job["k"], "device": device, "use_sparse_activations": device == "cpu"}
    saes = {name: TopKTrainingSAEConfig(model.config.hidden_size, job["latents"], **shape) for name in hooks}
    with tempfile.TemporaryDirectory() as scratch:
        config = MultiSAETrainingRunnerConfig(
            saes,
            hooks,
            model_name=job["model"],
            model_class_name="AutoModelForCausalLM",
            streaming=False,
            training_tokens=job["steps"] * job["batch_size"],
            train_batch_size_tokens=job["batch_size"],
            device=device,
            autocast=model.dtype == torch.bfloat16,
            prefetch_llm_batches=device == "cuda",
            logger=LoggingConfig(log_to_wandb=False),
            checkpoint_path=None,
            output_path=scratch,
        )
        model.register_forward_hook(lambda module, inputs, output: (output.last_hidden_state,))  # in place of logits
        proxy = HookedProxyLM(model, tokenizer, hook_names=sorted(set(hooks.values())))
        MultiSAETrainingRunner(config, Dataset.from_dict({"input_ids": windows.tolist()}), proxy).run()
    return {"tokens": config.training_tokens}


if __name__ == "__main__":
    measuring.serve({"sparsify": sparsify, "SAELens": saelens})
