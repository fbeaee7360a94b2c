"""A device named `pretend`, which computes on the CPU and is as strict as the strictest real accelerator.

It refuses tensors of two devices in one operation and `.numpy()`, as CUDA does, and float64, as MPS does. It also
refuses a copy that does not wait, since that is safe only on CUDA. Importing this module registers the device for
the rest of the process, so import it only in a process of its own.
"""

from collections import Counter
from contextlib import nullcontext
from functools import partial

import torch
from torch.utils import backend_registration
from torch.utils._python_dispatch import return_and_correct_aliasing
from torch.utils._pytree import tree_leaves, tree_map

NAME = "pretend"
aten = torch.ops.aten
counts = Counter()
"""Of `operations` on the device, and of `waits` for it: reading a value, or a shape that depends on values."""

_FACTORIES = (aten.empty.memory_format, aten.empty_strided.default, aten.eye.m, aten.eye.default, aten.linspace.default)
_FACTORIES += (aten.arange.default, aten.arange.start, aten.arange.start_step)
_COPIES = (aten._to_copy.default, aten.copy_.default)
_TAKE_HOST_INDEXES = (aten.index.Tensor, aten.index_put_.default, aten.index_put.default, aten._index_put_impl_.default)


class OnDevice(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, host):
        if host.dtype == torch.float64:
            raise TypeError("The pretend accelerator has no float64.")
        tensor = torch.Tensor._make_wrapper_subclass(
            cls, host.shape, host.stride(), host.storage_offset(), dtype=host.dtype, device=f"{NAME}:0"
        )
        tensor.host = host
        return tensor

    def __repr__(self):
        return f"OnDevice({self.host})"

    def tolist(self):
        return self.cpu().tolist()

    @property
    def data(self):
        return self.detach()

    @data.setter
    def data(self, other):
        torch.Tensor.data.__set__(self, other)
        self.host = other.host

    @classmethod
    def __torch_dispatch__(cls, operation, types, arguments=(), keywords=None):
        # In inference mode, an operation such as `to` arrives whole.
        result = operation.decompose(*arguments, **keywords or {}) if operation not in _FACTORIES else NotImplemented
        return _run(operation, arguments, keywords or {}) if result is NotImplemented else result


def _is_pretend(value):
    return isinstance(value, torch.device) and value.type == NAME


def _check(operation, arguments, keywords):
    if operation in _COPIES:
        if keywords.get("non_blocking") or arguments[2:] == (True,):
            raise RuntimeError("A copy that does not wait is safe only on CUDA.")
        return
    takes_indexes = operation in _TAKE_HOST_INDEXES and isinstance(arguments[0], OnDevice)
    for value in tree_leaves((arguments[2:] if takes_indexes else arguments, keywords)):
        is_host_tensor = isinstance(value, torch.Tensor) and not isinstance(value, OnDevice) and value.dim() > 0
        is_host_generator = isinstance(value, torch.Generator)
        if is_host_tensor or is_host_generator:
            raise RuntimeError(f"{operation} got values of two devices, cpu and {NAME}.")


def _on_host(value):
    if isinstance(value, OnDevice):
        return value.host
    return torch.device("cpu") if _is_pretend(value) else value


def _on_device(value):
    return OnDevice(value) if isinstance(value, torch.Tensor) else value


def _run(operation, arguments, keywords):
    _check(operation, arguments, keywords)
    is_copied_out = operation is aten.copy_.default and not isinstance(arguments[0], OnDevice)
    is_moved_out = keywords.get("device") is not None and not _is_pretend(keywords["device"])
    needs_values = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(operation.tags)
    if operation is aten.index.Tensor:
        needs_values = any(isinstance(index, OnDevice) and index.dtype == torch.bool for index in arguments[1])
    counts.update(operations=1, waits=bool(is_copied_out or is_moved_out or needs_values))
    result = operation(*tree_map(_on_host, arguments), **tree_map(_on_host, keywords))
    if is_copied_out:
        return arguments[0]
    if is_moved_out:
        return result
    with torch.inference_mode(arguments[0].is_inference()) if operation.is_view else nullcontext():
        result = tree_map(_on_device, result)
    return return_and_correct_aliasing(operation, arguments, keywords, result)


def _make(operation, *arguments, **keywords):
    return _run(operation, arguments, keywords)


def _copy_from(source, target, non_blocking=False):
    """`torch.tensor` copies this way."""
    return _run(aten.copy_.default, (target, source, non_blocking), {})


class _Module(backend_registration._DummyBackendModule):
    def get_amp_supported_dtype(self):
        return [torch.bfloat16, torch.float16]

    def get_rng_state(self, device=None):
        return torch.get_rng_state()

    def set_rng_state(self, state, device=None):
        torch.set_rng_state(state)


backend_registration._setup_privateuseone_for_python_backend(NAME, _Module())
_library = torch.library.Library("aten", "IMPL")
_library.impl("_copy_from", _copy_from, "PrivateUse1")
for factory in _FACTORIES:
    _library.impl(factory, partial(_make, factory), "PrivateUse1")
torch.autograd.set_multithreading_enabled(False)
