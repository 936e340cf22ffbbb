"""Collective communication on host and GPU arrays, with the same bits every time.

    import allfold, numpy

    with allfold.init() as world:
        values = numpy.full(1024, world.rank, dtype="float32")
        world.all_reduce(values)

Start it with ``allfold run -n 4 -- python program.py``, torchrun, mpirun or srun.
The package also gives ``torch.distributed`` the backend ``"allfold"``.
"""

from ._batch import estimate, group
from ._communicator import Communicator
from ._errors import (
    AbortedError,
    CheckError,
    CudaError,
    DisagreementError,
    Error,
    InternalError,
    InvalidArgumentError,
    InvalidUsageError,
    NoQuorumError,
    RemoteError,
    ResourceError,
    TimeoutError,
)
from ._install import check, get_include, get_library_dir
from ._join import Store, init, settings
from ._memory import zeros
from ._native import VERSION as _VERSION
from ._start import start
from ._window import Window

__version__: str = _VERSION

__all__ = [
    "AbortedError",
    "CheckError",
    "Communicator",
    "CudaError",
    "DisagreementError",
    "Error",
    "InternalError",
    "InvalidArgumentError",
    "InvalidUsageError",
    "NoQuorumError",
    "RemoteError",
    "ResourceError",
    "Store",
    "TimeoutError",
    "Window",
    "check",
    "estimate",
    "get_include",
    "get_library_dir",
    "group",
    "init",
    "settings",
    "start",
    "zeros",
]

# Tracebacks, help() and pickles then use the names that will last.
for _name in __all__:
    globals()[_name].__module__ = __name__
del _name
