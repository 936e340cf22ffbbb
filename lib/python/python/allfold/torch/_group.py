"""The backend as a whole ``ProcessGroup``, for releases where ``Backend`` cannot serve.

Calls then bypass the dispatcher, and what it and the group's backends would do is done here.
"""

from __future__ import annotations

from typing import Any

import torch
import torch.distributed as dist

from ._operations import Operations
from ._tracing import uncompiled


@uncompiled
class AllfoldGroup(Operations, dist.ProcessGroup):
    """For PyTorch before 2.16."""

    @classmethod
    def join(cls, store: Any, *args: Any) -> Any:
        # 2.15 would attach its flight recorder, and fails where a group has no backend inside.
        getattr(dist.distributed_c10d, "_FR_SELF_RECORDING_BACKENDS", set[str]()).add("allfold")
        group = super().join(store, *args)
        group._store = store
        return group

    def get_group_store(self) -> Any:
        return self._store

    def getGroupName(self) -> str:
        return self.place.name

    def setGroupName(self, name: str) -> None:
        self.place.name = name

    def getGroupDesc(self) -> str:
        return self.place.description

    def setGroupDesc(self, description: str) -> None:
        self.place.description = description

    @property
    def _device_types(self) -> list[torch.device]:
        return [torch.device("cpu"), torch.device("cuda")]

    def _get_backend(self, device: torch.device) -> AllfoldGroup:
        return self

    supports_coalescing = False

    def _start_coalescing(self, device: torch.device) -> None:
        self.start_coalescing()

    def _end_coalescing(self, device: torch.device) -> dist.Work:
        return self.end_coalescing()
