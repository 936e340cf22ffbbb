"""Unchanged frameworks on allfold, and allfold's Python package, with ranks that share GPU 0.

    CLIENT_LIBRARY=PREFIX/lib/libnccl.so.2 pytest tests/gpu/clients

The package `allfold` must be importable. Beside the library must be the name libnccl.so and the
programs `allfold` and `cudarc-client`, as in the folder that Cargo builds them in.
LAUNCH_LOGS may name a folder for every rank's output.
"""

import os
import subprocess
import sys
from pathlib import Path

import pytest

import ranks
from ranks import Launch, each_check

OWN, SHARED = Path(__file__).parent / "programs", ranks.HERE / "programs"
REPLAYS = ranks.HERE.parent / "clients/programs"
LIBRARY = Path(os.environ.get("CLIENT_LIBRARY", "")).absolute()

COMMON = {"RANKS_SECONDS_PER_CHECK": "45", "NCCL_DEBUG": "VERSION", "NCCL_MAX_CTAS": "8"}
PRELOAD = {**COMMON, "LD_PRELOAD": str(LIBRARY)}
JAX = {**PRELOAD, "XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
# cudarc opens the name libnccl.so, which a preload does not answer to.
LIBRARY_PATH = filter(None, [str(LIBRARY.parent), os.environ.get("LD_LIBRARY_PATH")])
CUDARC = {**COMMON, "LD_LIBRARY_PATH": os.pathsep.join(LIBRARY_PATH)}
# GPU images seldom have `ip`. The request is SIOCSIFFLAGS, and the flag IFF_UP.
LOOPBACK_UP = """import fcntl, os, socket, struct, sys
fcntl.ioctl(socket.socket(), 0x8914, struct.pack("16sH22x", b"lo", 1))
os.execv(sys.argv[1], sys.argv[1:])"""

# The longest first, and those that kill a rank last.
LAUNCHES = [
    Launch(program, size, *arguments, environment=environment, seconds=100)
    for program, arguments, environment, sizes in [
        (SHARED / "distributed.py", ["nccl", "cuda"], PRELOAD, [4, 2]),
        (SHARED / "distributed.py", ["allfold", "cuda"], COMMON, [4, 2]),
        (OWN / "torch_lifecycle.py", ["blocking"], PRELOAD, [4, 2]),
        (OWN / "torch_lifecycle.py", ["non-blocking"], PRELOAD, [4, 2]),
        (REPLAYS / "torch_replay.py", ["cuda", "blocking"], PRELOAD, [4]),
        (REPLAYS / "torch_replay.py", ["cuda", "non-blocking"], PRELOAD, [2]),
        (REPLAYS / "serving_replay.py", ["cuda"], PRELOAD, [4, 2]),
        (OWN / "torch_straggler.py", [], PRELOAD, [4]),
        (OWN / "nccl4py_collectives.py", [], PRELOAD, [4, 2]),
        (OWN / "jax_collectives.py", [], JAX, [4, 2]),
        (OWN / "cupy_collectives.py", [], PRELOAD, [4, 2]),
        (SHARED / "arrays.py", ["torch-cuda"], COMMON, [2]),
        (SHARED / "arrays.py", ["cupy"], COMMON, [4]),
        (SHARED / "elastic.py", ["cupy"], COMMON, [3]),
        (OWN / "cudarc_collectives.py", [], CUDARC, [4, 2]),
        (OWN / "gpu_faults.py", ["nccl"], PRELOAD, [4]),
        (OWN / "gpu_faults.py", ["python"], COMMON, [4]),
    ]
    for size in sizes
]


@pytest.mark.parametrize(**each_check(LAUNCHES))
def test(launched, launch, check):
    if problems := launch.problems(check):
        pytest.fail(problems, pytrace=False)


@pytest.mark.parametrize("launch", LAUNCHES, ids=lambda launch: launch.name)
def test_it_ran_on_allfold(launched, launch):
    assert [log.count(" is in use") for log in launch.logs] == [1] * launch.size


def test_torchrun_trains_under_exec(launched):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--standalone"]
    training = [*torchrun, "--local-addr=127.0.0.1", REPLAYS / "torchrun_training.py", "cuda"]
    # The launcher's store listens on every interface.
    isolated = ["unshare", "--net", "--map-root-user", sys.executable, "-c", LOOPBACK_UP]
    environment = {**os.environ, **ranks.LOOPBACK, **COMMON, "PYTHONPATH": str(ranks.HERE)}
    command = [*isolated, LIBRARY.with_name("allfold"), "exec", "--", *training]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=120)
    assert done.stdout.count(" trained on PyTorch ") == 2, done.stdout + done.stderr
    assert done.returncode == 0 and (done.stdout + done.stderr).count(" is in use") == 2
