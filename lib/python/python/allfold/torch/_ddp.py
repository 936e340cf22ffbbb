"""What DDP does in C++ only for the backends that PyTorch ships."""

from __future__ import annotations

import functools
from typing import Any

import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from ._operations import Operations


@functools.cache
def adapt_ddp() -> None:
    _translate_builtin_hooks()
    _name_the_backend_in_logs()


def _is_on_allfold(model: Any) -> bool:
    backend = model.process_group._get_backend(model.device)
    return isinstance(getattr(backend, "wrapped_pg", backend), Operations)


def _translate_builtin_hooks() -> None:
    """The hook for float16 takes only a kind of future that Python cannot make, so models on our
    groups get PyTorch's Python version of it."""
    register = DistributedDataParallel._register_builtin_comm_hook

    @functools.wraps(register)
    def register_ours(model: Any, comm_hook_type: Any) -> None:
        from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook

        if _is_on_allfold(model) and comm_hook_type == dist.BuiltinCommHookType.FP16_COMPRESS:
            model.register_comm_hook(model.process_group, fp16_compress_hook)
        else:
            register(model, comm_hook_type)

    DistributedDataParallel._register_builtin_comm_hook = register_ours


def _name_the_backend_in_logs() -> None:
    """DDP's log calls every other backend "custom"."""
    get = DistributedDataParallel._get_ddp_logging_data

    @functools.wraps(get)
    def get_ours(model: Any) -> Any:
        data = get(model)
        if _is_on_allfold(model):
            data["backend_name"] = "allfold"
        return data

    DistributedDataParallel._get_ddp_logging_data = get_ours
