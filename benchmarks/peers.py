"""The peers' side of each comparison. It runs in their own environment.

They are given what we work out for ourselves: rows that are centred, scaled and already on the device.
"""

import itertools
import math
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch

from benchmarks import measuring
from benchmarks.measuring import Job

_JUMPRELU = {"jumprelu_init_threshold": 0.5, "jumprelu_bandwidth": 1.0, "jumprelu_ste_to_input": True}
"""For rows of unit variance."""


def _normalized(job: Job, most: int | None = None) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """The rows, and the mean and scale that they were given."""
    rows = torch.from_numpy(np.array(np.load(Path(job["rows"], "train.npy"), "r")[:most], np.float32)).to(job["device"])
    mean = rows.mean(0)
    scale = rows.sub_(mean).var(0).mean().rsqrt()
    return rows.mul_(scale), mean, scale


def _shuffled(rows: torch.Tensor, size: int) -> Iterator[torch.Tensor]:
    while True:
        yield from (rows[picks] for picks in torch.randperm(len(rows), device=rows.device).split(size))


def _saelens_trainer(job: Job, batches: Iterator[torch.Tensor], width: int, autocast: bool) -> Any:
    import sae_lens
    from sae_lens.config import SAETrainerConfig
    from sae_lens.training.sae_trainer import SAETrainer

    torch.manual_seed(job.get("seed", 0))
    latents = job["latents"]
    steps = job["train_rows"] // job["batch_size"]
    name, options = {
        "topk": ("TopK", {"k": job["k"], "use_sparse_activations": job["device"] == "cpu"}),
        "batchtopk": ("BatchTopK", {"k": job["k"]}),
        "matryoshka": (
            "MatryoshkaBatchTopK",
            {"k": job["k"], "matryoshka_widths": [n * latents // 32 for n in (1, 3, 7, 15, 32)]},
        ),
        "jumprelu": (
            "JumpReLU",
            _JUMPRELU | {"jumprelu_sparsity_loss_mode": job.get("loss", "step"), "target_l0": job["k"]},
        ),
        "relu": ("Standard", {}),
        "gated": ("Gated", {}),
    }[job["architecture"]]
    options |= {"aux_loss_coefficient": job["aux"]} if "aux" in job else {}
    config = getattr(sae_lens, f"{name}TrainingSAEConfig")(width, latents, device=job["device"], **options)
    sae = getattr(sae_lens, f"{name}TrainingSAE")(config)
    lr = job.get("lr", 3e-4)
    schedule = {
        "lr": lr,
        "lr_end": lr / 10,
        "lr_warm_up_steps": steps // 50,
        "lr_decay_steps": steps // 5,
        "dead_feature_window": job.get("dead_window", 64),
    }
    settings = SAETrainerConfig(
        job["train_rows"], job["batch_size"], device=job["device"], autocast=autocast, **schedule
    )
    return SAETrainer(settings, sae, batches)


def _hold_l0(trainer: Any, k: int, start: float) -> None:
    """Adjusts a penalty's coefficient until L0 is k, as SynthSAEBench's authors do, and hardly while L0 nears k."""
    step = trainer.step
    names = list(trainer.get_coefficients())
    integral = math.log(start)
    excess = 0.0
    earlier = 4.0

    def controlled(batch: torch.Tensor) -> Any:
        nonlocal integral, excess, earlier
        output = step(batch)
        l0 = float(output.feature_acts.count_nonzero()) / len(batch)
        gap = math.log(max(l0, 0.01) / k)
        excess = min(max(gap, -1), 1)
        earlier = 0.98 * earlier + 0.02 * gap
        integral += (0.0005 if abs(gap) < abs(earlier) - 0.02 else 0.005) * excess
        return output

    if names:
        trainer.step = controlled
        trainer.get_coefficients = lambda: dict.fromkeys(names, math.exp(integral + excess))


def saelens_train(job: Job) -> Job:
    """Leaves a checkpoint for raw rows in `out`."""
    from safetensors.torch import load_file, save_file

    rows, mean, scale = _normalized(job, job["train_rows"])
    autocast = measuring.bfloat16_is_faster(job["device"])
    trainer = _saelens_trainer(job, _shuffled(rows, job["batch_size"]), rows.shape[1], autocast)
    if job.get("loss") != "quadratic":  # which aims at k itself
        _hold_l0(trainer, job["k"], 0.02 if job["architecture"] == "jumprelu" else 1)  # more would kill its latents
    start = time.perf_counter()
    sae = trainer.fit()
    measuring.wait(job["device"])
    seconds = time.perf_counter() - start
    weights, _ = sae.save_inference_model(job["out"])
    tensors = load_file(weights, job["device"])
    raw = {
        "W_enc": tensors["W_enc"] * scale,
        "W_dec": tensors["W_dec"] / scale,
        "b_dec": tensors["b_dec"] / scale + mean,
    }
    save_file(tensors | raw, weights)
    return {"seconds": seconds}


def _saelens_step(job: Job, batches: Iterator[torch.Tensor], width: int, autocast: bool) -> Callable[[], Any]:
    trainer = _saelens_trainer(job, batches, width, autocast)
    return lambda: trainer.step(next(batches))


def _sparsify_step(job: Job, batches: Iterator[torch.Tensor], width: int, autocast: bool) -> Callable[[], Any]:
    """Its `Trainer` runs a language model too, so this makes the same calls on stored rows, with fused Adam."""
    from sparsify import SparseCoder, SparseCoderConfig

    torch.set_float32_matmul_precision("high")
    device = job["device"]
    dead = round(job["dead"] * job["latents"])
    transcode = job.get("family") == "transcoder"
    config = SparseCoderConfig(num_latents=job["latents"], k=job["k"], transcode=transcode, skip_connection=transcode)
    sae = SparseCoder(width // 2 if transcode else width, config, device)
    optimizer = torch.optim.Adam(sae.parameters(), 2e-4, fused=True)
    idle = torch.zeros(job["latents"], dtype=torch.int64, device=device)
    sae.encoder.bias.data[:dead] = -1000
    idle[:dead] = 1 << 40

    def step() -> None:
        x, *y = (half.contiguous() for half in next(batches).chunk(1 + transcode, 1))
        if not transcode:
            sae.set_decoder_norm_to_unit_norm()
        with torch.autocast(device, torch.bfloat16, autocast):
            out = sae(x, *y, dead_mask=idle > 10_000_000 if dead else None)
        (out.fvu + out.auxk_loss / 32).backward()
        if not transcode:
            sae.remove_gradient_parallel_to_decoder_directions()
        optimizer.step()
        optimizer.zero_grad()
        idle.add_(len(x)).index_fill_(0, out.latent_indices.flatten(), 0)

    return step


def _plain_crosscoder_step(job: Job, batches: Iterator[torch.Tensor], width: int, autocast: bool) -> Callable[[], Any]:
    """BatchTopK as research code has it: dense products under autograd, here with fused Adam and without AuxK."""
    device = job["device"]
    latents = job["latents"]
    decoder = torch.nn.functional.normalize(torch.randn(latents, width, device=device))
    weights = [
        each.requires_grad_()
        for each in (decoder.clone(), decoder.new_zeros(latents), decoder, decoder.new_zeros(width))
    ]
    optimizer = torch.optim.Adam(weights, 2e-4, fused=True)
    encoder, b_enc, _, b_dec = weights

    def step() -> None:
        x = next(batches)
        with torch.autocast(device, torch.bfloat16, autocast):
            codes = torch.nn.functional.linear(x, encoder, b_enc).relu()
            with torch.no_grad():
                scores = codes * decoder.view(latents, 2, -1).norm(dim=2).sum(1)
                lowest = scores.flatten().topk(job["k"] * len(x), sorted=False).values.min()
            loss = torch.nn.functional.mse_loss(torch.addmm(b_dec, codes * (scores >= lowest), decoder), x)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


class _StoredMlp(torch.nn.Module):
    """A model for sparsify's `Trainer`. Its token ids are the numbers of stored rows, which its one MLP plays back."""

    def __init__(self, rows: torch.Tensor) -> None:
        super().__init__()
        self._rows = rows
        self.device = rows.device
        self.mlp = torch.nn.Identity()
        self.mlp.forward = lambda x: self._output
        self.dummy_inputs = {"input_ids": torch.zeros((1, 1), dtype=torch.int64)}

    @property
    def base_model(self) -> torch.nn.Module:
        return self

    def forward(self, input_ids: torch.Tensor) -> torch.Tensor:
        x, self._output = self._rows[input_ids].float().chunk(2, -1)
        return self.mlp(x)


def sparsify_transcoder(job: Job) -> Job:
    """Its own `Trainer` on raw rows, which is how it gets them. Leaves the checkpoint in `out`."""
    from sparsify import SparseCoderConfig, TrainConfig, Trainer

    rows = torch.from_numpy(np.load(Path(job["rows"], "train.npy"))[: job["train_rows"]]).to(job["device"])
    order = torch.randperm(len(rows), generator=torch.Generator().manual_seed(0)).view(-1, job["batch_size"])
    coder = SparseCoderConfig(num_latents=job["latents"], k=job["k"], transcode=True, skip_connection=True)
    options = {"optimizer": job["optimizer"], "lr": job["lr"], "lr_warmup_steps": len(order) // 50, "batch_size": 1}
    options |= {"hookpoints": ["mlp"], "log_to_wandb": False, "save_dir": str(Path(job["out"]).parent)}
    config = TrainConfig(coder, run_name=Path(job["out"]).name, **options)
    start = time.perf_counter()
    Trainer(config, [{"input_ids": ids} for ids in order], _StoredMlp(rows)).fit()
    return {"seconds": time.perf_counter() - start}


def speed(job: Job) -> Job:
    rows = _normalized(job, 4 * job["batch_size"])[0]
    autocast = measuring.bfloat16_is_faster(job["device"])
    make = _sparsify_step if job["architecture"] == "topk" else _saelens_step
    make = _plain_crosscoder_step if job.get("family") == "crosscoder" else make
    step = make(job, itertools.cycle(rows.split(job["batch_size"])), rows.shape[1], autocast)
    return {
        "ms": measuring.median_ms(step, job["device"], job["repeats"], job["seconds"]),
        "precision": "bfloat16" if autocast else "float32",
    }


if __name__ == "__main__":
    measuring.serve({"train": saelens_train, "speed": speed, "transcoder": sparsify_transcoder})
