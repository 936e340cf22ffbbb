"""Importing this registers the ``torch.distributed`` backend ``"allfold"``, for CPU and CUDA.

import allfold.torch
torch.distributed.init_process_group("allfold")
"""

import torch.distributed

from ._group import AllfoldGroup

__all__: list[str] = []

# Registering would also make us the choice of programs that name no backend, on some releases.
_defaults = dict(torch.distributed.Backend.default_device_backend_map)
torch.distributed.Backend.register_backend("allfold", AllfoldGroup, devices=["cpu", "cuda"])
torch.distributed.Backend.default_device_backend_map.update(_defaults)
