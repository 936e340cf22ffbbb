"""Registers the ``torch.distributed`` backend ``"allfold"``, for CPU and CUDA.

PyTorch imports this as it starts, so the rest of the backend waits until a group is made.
"""

from __future__ import annotations

import os
from typing import Any

import torch.distributed

from ._release import SUBCLASSES_BACKEND

__all__: list[str] = []


def _create(where: Any, _options: object) -> Any:
    from . import _ddp
    from ._backend import AllfoldBackend
    from ._group import AllfoldGroup
    from ._place import Place

    _ddp.adapt_ddp()
    ranks = where.global_ranks_in_group or range(where.group_size)
    place = Place(where.group_id, getattr(where, "group_desc", ""), list(ranks))
    kind = AllfoldBackend if SUBCLASSES_BACKEND else AllfoldGroup
    return kind.join(where.store, where.group_rank, place, where.timeout)


def _register() -> None:
    backends = torch.distributed.Backend
    # Registering would also make us the choice of programs that name no backend, on some releases.
    defaults = dict(backends.default_device_backend_map)
    backends.register_backend("allfold", _create, extended_api=True, devices=["cpu", "cuda"])
    backends.default_device_backend_map.update(defaults)
    # `allfold exec --gloo` and `allfold default on --gloo` set this.
    is_off = os.environ.get("ALLFOLD_ENABLE", "").lower() in ("0", "false", "off", "no")
    if os.environ.get("_ALLFOLD_GLOO") and not is_off:
        from ._gloo import stand_in_for_gloo

        stand_in_for_gloo()


_register()
