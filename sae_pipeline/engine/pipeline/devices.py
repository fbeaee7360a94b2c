"""Choosing devices, and leasing them by file locks, which hold across runs and free themselves after `kill -9`."""

import fcntl
import logging
import os
import re
import socket
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from sae_pipeline.engine.limits import available_cores
from sae_pipeline.errors import DeviceError

_NVIDIA_DEVICES = Path("/dev")


def check_device_name(device: str) -> None:
    if not re.fullmatch(r"auto|cpu|mps|cuda(:\d+)?", device):
        raise DeviceError(f"The device {device!r} is not known. Use auto, cuda, cuda:N, mps or cpu.")


def candidates(device: str) -> dict[str, str]:
    """The devices that would do, each with the name of its lock."""
    import torch

    check_device_name(device)
    gpus = torch.cuda.device_count() if device.startswith(("auto", "cuda")) and torch.cuda.is_available() else 0
    # By UUID, since CUDA_VISIBLE_DEVICES gives one GPU different numbers in different processes.
    found = {f"cuda:{number}": str(torch.cuda.get_device_properties(number).uuid) for number in range(gpus)}
    if device.startswith("cuda"):
        if device != "cuda":
            found = {name: lock for name, lock in found.items() if name == device}
        if not found:
            raise DeviceError(
                f"The device {device} was asked for, and torch sees {gpus} CUDA GPUs. Use `auto` or `cpu`."
            )
    if device == "mps" and not torch.backends.mps.is_available():
        raise DeviceError("The device mps was asked for, and torch cannot use it here. Use `auto` or `cpu`.")
    fallback = "mps" if device != "cpu" and torch.backends.mps.is_available() else "cpu"
    return found or {fallback: fallback}


def unusable_gpu() -> str | None:
    """For when torch sees no GPU: the fix, if the machine has one that was not hidden on purpose."""
    import torch

    if not any(_NVIDIA_DEVICES.glob("nvidia[0-9]*")) or os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return None
    built = f"needs a driver for CUDA {torch.version.cuda}" if torch.version.cuda else "is built without CUDA"
    return (
        f"This machine has an NVIDIA GPU that torch cannot use, so the far slower CPU is taken. torch "
        f"{torch.__version__} {built}. Update the driver, or install a torch for the CUDA version that `nvidia-smi` "
        "shows. Choose the device `cpu` to end this warning."
    )


def _fit_threads_to_quota() -> None:
    import torch

    if "OMP_NUM_THREADS" not in os.environ and torch.get_num_threads() > available_cores():
        torch.set_num_threads(available_cores())


@contextmanager
def lease(device: str, count: int, store: Path, log: logging.Logger) -> Iterator[list[str]]:
    """Waits for `count` devices, or all for 0. The CPU counts as any number, and is leased per store:
    two steps that each spread over all cores are far slower than one after the other."""
    locks = candidates(device)
    on_cpu = "cpu" in locks
    if on_cpu and device == "auto" and (problem := unusable_gpu()):
        log.warning(problem)
    _fit_threads_to_quota()
    if not on_cpu and count > len(locks):
        raise DeviceError(f"`devices: {count}` needs that many GPUs, and {device} gives {len(locks)}. Lower it.")
    if on_cpu:
        folder = store / ".locks" / "devices" / socket.gethostname()
    else:
        folder = _shared_folder()
    folder.mkdir(parents=True, exist_ok=True)
    needed = 1 if on_cpu else count or len(locks)
    waited = False
    while True:
        with ExitStack() as held:
            taken: list[str] = []
            for name, lock in locks.items():
                if len(taken) < needed and _try_lock(folder / f"{lock}.lock", held):
                    taken.append(name)
            if len(taken) == needed:
                log.info(f"Using {', '.join(taken)}" + (" (device: auto)" if device == "auto" else ""))
                try:
                    yield taken * max(count, 1) if on_cpu else taken
                finally:
                    _release_memory(taken)
                return
        if not waited:
            log.info(f"Waiting for {' or '.join(locks)}, which another step is using")
        waited = True
        time.sleep(0.2 + os.getpid() % 16 / 100)  # uneven, or two takers of several GPUs could collide for ever


def _shared_folder() -> Path:
    folder = Path(os.environ.get("SAE_DEVICE_LOCKS") or Path(tempfile.gettempdir(), "sae-pipeline-devices"))
    with suppress(FileExistsError):
        folder.mkdir(parents=True)
        folder.chmod(0o1777)  # a GPU is shared between users too
    return folder


def _try_lock(path: Path, held: ExitStack) -> bool:
    # In a shared folder, Linux refuses O_CREAT on another user's file.
    descriptor = os.open(path, os.O_RDWR | os.O_NOFOLLOW | (0 if path.exists() else os.O_CREAT), 0o666)
    held.callback(os.close, descriptor)
    with suppress(PermissionError):
        os.fchmod(descriptor, 0o666)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def _release_memory(devices: list[str]) -> None:
    if devices[0].startswith("cuda"):
        import gc

        import torch

        gc.collect()
        torch.cuda.empty_cache()
