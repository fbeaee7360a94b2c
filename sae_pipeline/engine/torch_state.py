"""Keeping a notebook's global torch settings, or those that an interrupted step left, out of our work."""

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager


@contextmanager
def torch_defaults() -> Iterator[None]:
    with ExitStack() as stack:
        torch = sys.modules.get("torch")
        if torch:  # or else nobody has changed them
            stack.enter_context(torch.inference_mode(False))
            stack.enter_context(torch.enable_grad())
            stack.callback(torch.set_default_dtype, torch.get_default_dtype())
            torch.set_default_dtype(torch.float32)
            for kind in filter(torch.is_autocast_enabled, ("cpu", "cuda")):
                stack.enter_context(torch.autocast(kind, enabled=False))
            if torch.get_default_device().type != "cpu":  # it slows every call, so only where it is needed
                stack.enter_context(torch.device("cpu"))
        yield
