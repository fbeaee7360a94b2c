"""Reading and replacing the signal at a site."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from sae_pipeline.config.activations import Site
from sae_pipeline.datasets.modality import Modality
from sae_pipeline.engine.hardware import is_out_of_memory
from sae_pipeline.errors import ConfigError, DeviceMemoryError, PipelineError, first_line
from sae_pipeline.models.adapter import Items, ModelAdapter, ModelSpec
from sae_pipeline.models.norms import before_gain, gain_of
from sae_pipeline.models.positions import pool
from sae_pipeline.models.widening import InFloat32

Handler = Callable[[Tensor], Tensor | None]
"""Gets the signal. Returns what should stand in its place, or None to leave it."""
Edit = Callable[[Tensor], Tensor]
"""From float32 rows [n, d] to what replaces them."""


class _Captured(BaseException):
    """Ends the forward pass. Not an `Exception`, so that no handler in a model can swallow it."""


def first_tensor(value: Any) -> Tensor | None:
    """Blocks return a tensor, attention a tuple, and whole models a mapping."""
    if isinstance(value, Tensor):
        return value
    if isinstance(value, Mapping):
        value = list(value.values())
    if isinstance(value, tuple | list):
        for child in value:
            found = first_tensor(child)
            if found is not None:
                return found
    return None


def output_tensor(module: nn.Module, site: Site, kwargs: dict[str, Any], output: Any) -> Tensor | None:
    """Of a pair of streams, the image's is shaped like `hidden_states`. If both are, a block has it second."""
    if site.stream is None or not isinstance(output, tuple) or len(output) != 2:
        return first_tensor(output)
    shape = getattr(kwargs.get("hidden_states"), "shape", None)
    fits = [isinstance(each, Tensor) and each.shape == shape for each in output]
    if sum(fits) == 1:
        image = fits.index(True)
    else:
        image = int("Block" in type(module).__name__)
    return first_tensor(output[image if site.stream == "image" else 1 - image])


def _replace(value: Any, old: Tensor, new: Tensor) -> Any:
    if value is old:
        return new.to(old.dtype)
    if isinstance(value, dict):
        for key in list(value):
            value[key] = _replace(value[key], old, new)
    elif isinstance(value, tuple | list):
        children = [_replace(child, old, new) for child in value]
        if hasattr(value, "_fields"):
            return type(value)(*children)
        return type(value)(children)
    return value


@contextmanager
def intercept(module: nn.Module, site: Site, handler: Handler) -> Iterator[None]:
    inputs: list[Tensor] = []

    def tensor_in(value: Any, what: str) -> Tensor:
        tensor = first_tensor(value)
        if tensor is None:
            raise ConfigError(f"The {what} of {site.module} holds no tensor. Choose another module or signal.")
        return tensor

    def before(_: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        text = kwargs.get("encoder_hidden_states") if site.stream == "text" else None
        tensor = tensor_in((text, args, kwargs.get("hidden_states"), kwargs), "input")
        if site.signal == "diff":
            inputs.append(tensor.to(torch.float32, copy=True))  # the module may change it in place
        elif site.signal == "residual":
            # The block holds this very tensor, and later adds its update to it. So an edit in place reaches both.
            if (new := handler(tensor.clone())) is not None:
                tensor.copy_(new)
        elif (new := handler(tensor)) is not None:
            return _replace(args, tensor, new), _replace(kwargs, tensor, new)
        return None

    def after(_: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any) -> Any:
        tensor = tensor_in(output_tensor(module, site, kwargs, output), "output")
        if site.signal == "output":
            new = handler(tensor)
        elif site.signal == "normalized":
            normalized = before_gain(module, tensor_in((args, kwargs), "input").to(tensor.device), site.module)
            edited = handler(normalized.clone())
            new = None if edited is None else tensor + (edited - normalized) * gain_of(module, tensor)
        else:
            start = inputs.pop().to(tensor.device)
            if start.shape != tensor.shape:
                raise ConfigError(
                    f"{site.module} takes {list(start.shape[1:])} and gives {list(tensor.shape[1:])}, so it has no "
                    "`diff`. Use `signal: output`, or a module that keeps its shape."
                )
            update = handler(tensor.float() - start)
            new = None if update is None else start + update
        return None if new is None else _replace(output, tensor, new)

    with ExitStack() as hooks:
        if site.signal not in ("output", "normalized"):
            hooks.enter_context(module.register_forward_pre_hook(before, with_kwargs=True))
        if site.signal not in ("input", "residual"):
            hooks.enter_context(module.register_forward_hook(after, with_kwargs=True))
            # transformers records `hidden_states` by hooks that stay from earlier calls. They must see the edit.
            # The public `prepend=True` would also jump the queue of the user's own hooks.
            present: Any = module._forward_hooks
            for number, hook in list(present.items()):
                if getattr(hook, "__module__", "").startswith("transformers."):
                    present.move_to_end(number)
        yield


def channel_axis(shape: torch.Size, site: Site) -> int:
    """Images are square, so in four dimensions the two equal sides tell NCHW from NHWC."""
    if site.channel_axis is None:
        if len(shape) == 4 and not shape[1] == shape[2] != shape[3]:
            return 1
        return len(shape) - 1
    if not 0 < abs(site.channel_axis) < len(shape):
        raise ConfigError(f"{site.module} gives the shape {list(shape)}. Correct its `channel_axis`.")
    return site.channel_axis % len(shape)


def _outer_axes(shape: torch.Size, site: Site) -> tuple[int, int]:
    batch = site.batch_axis or 0
    channel = channel_axis(shape, site)
    if batch == channel or batch >= len(shape):
        raise ConfigError(f"{site.module} gives the shape {list(shape)}. Correct its `batch_axis`.")
    return batch, channel


def to_rows(signal: Tensor, site: Site) -> Tensor:
    """[n, positions, width]"""
    moved = signal.movedim(_outer_axes(signal.shape, site), (0, -1))
    return moved.reshape(len(moved), -1, moved.shape[-1])


def from_rows(rows: Tensor, like: Tensor, site: Site) -> Tensor:
    axes = _outer_axes(like.shape, site)
    return rows.reshape(like.movedim(axes, (0, -1)).shape).movedim((0, -1), axes)


def masked_rows(signal: Tensor, site: Site, mask: Tensor, spec: ModelSpec) -> Tensor:
    """Those that `edit_signal` gives to its edit."""
    rows = to_rows(signal, site).float().reshape(*mask.shape, -1)
    mask = mask.to(signal.device)
    if spec.config.positions == "pooled":
        return pool(rows, mask, spec.normalizes)[:, 0]
    return rows[mask]


def edit_signal(signal: Tensor, site: Site, mask: Tensor, spec: ModelSpec, edit: Edit) -> Tensor:
    """Edits the positions in `mask` [n, positions]. For a pooled vector, they all move by as much as it does."""
    rows = to_rows(signal, site).float()
    mask = mask.to(signal.device)
    rows = rows.reshape(*mask.shape, -1)
    if spec.config.positions == "pooled":
        mean = pool(rows, mask)[:, 0]
        length = mean.norm(dim=1, keepdim=True).clamp(min=1e-12) if spec.normalizes else 1
        edited = rows + (length * edit(mean / length) - mean)[:, None] * mask[..., None]
    else:
        edited = rows.index_put((mask,), edit(rows[mask]))
    return from_rows(edited, signal, site)


def _checked_rows(signal: Tensor, site: Site, items: int, where: str) -> Tensor:
    if not signal.is_floating_point() or signal.ndim < 2:
        raise ConfigError(f"{where} gives no rows of floats. Choose another module.")
    rows = to_rows(signal, site)
    shape = f"{where} gives the shape {list(signal.shape)} for {items} items"
    if rows.shape[1] == items == Modality.probe_items != len(rows) and site.batch_axis is None:
        raise ConfigError(f"{shape}, so its positions come first. Set the site's `batch_axis: 1`.")
    if len(rows) % items:
        raise ConfigError(f"{shape}, so it has no rows of its own for each. Choose another module.")
    return rows


@torch.no_grad()
def capture(adapter: ModelAdapter, sites: Mapping[str, Site], items: Items) -> dict[str, Tensor]:
    """[items, timesteps, positions, width] at each site, from one pass that stops after the last."""
    captured: dict[str, list[Tensor]] = {name: [] for name in sites}
    calls = dict.fromkeys(sites, 0)

    def keep(name: str, signal: Tensor) -> None:
        if calls[name] in adapter.calls:
            rows = _checked_rows(signal, sites[name], len(items), f"{adapter.spec.where}.sites.{name}")
            captured[name].append(rows)
            if all(len(each) == len(adapter.calls) for each in captured.values()):
                raise _Captured
            captured[name][-1] = rows.clone()  # later layers may work in place
        calls[name] += 1

    with ExitStack() as hooks, suppress(_Captured):
        for name, site in sites.items():
            hooks.enter_context(intercept(adapter.find(site.module), site, partial(keep, name)))
        run_checked(adapter, items)
        missed = next(name for name, each in captured.items() if len(each) < len(adapter.calls))
        raise ConfigError(
            f"{adapter.spec.where}.sites.{missed}: the forward pass on {adapter.spec.kind} does not call "
            f"{sites[missed].module}. Choose a module that `sae-pipeline sites` lists."
        )
    return {name: adapter.arrange(each, len(items)) for name, each in captured.items()}


def run_checked(adapter: ModelAdapter, items: Items) -> Tensor:
    spec = adapter.spec
    try:
        with InFloat32() if adapter.widens else nullcontext():
            return adapter.run(items)
    except PipelineError:
        raise
    except (RuntimeError, ValueError, TypeError, IndexError, AttributeError, AssertionError) as error:
        if is_out_of_memory(error):
            fix = "Lower `batch_size`" if len(items) > 1 else "Lower the dataset's `context` or the resolution"
            raise DeviceMemoryError(
                f"{spec.where}: out of device memory. {fix}, or set `precision: bfloat16` or `device_map: auto`."
            ) from error
        if spec.resolution:
            size = f" at resolution {spec.resolution}"
            key = "resolution"
        else:
            size = ""
            key = "dataset"
        raise ConfigError(
            f"{spec.where}: {spec.config.model} cannot run on {spec.kind}{size}: {first_line(error)}. "
            f"Check that `{key}` fits the model."
        ) from error
