"""Starts the selected launches side by side, and says so loudly when there is no GPU for them."""

import ctypes
import os
from concurrent.futures import ThreadPoolExecutor

import pytest


def has_gpu():
    count = ctypes.c_int()
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return False
    return driver.cuInit(0) == driver.cuDeviceGetCount(ctypes.byref(count)) == 0 < count.value


@pytest.fixture(scope="session")
def launched(request):
    """Runs every launch that a selected test needs."""
    if not has_gpu():
        pytest.skip("NO GPU: NO FRAMEWORK WAS TESTED ON ALLFOLD")
    if not os.path.isfile(os.environ.get("CLIENT_LIBRARY", "")):
        pytest.fail("set CLIENT_LIBRARY to the path of libnccl.so.2", pytrace=False)
    selected = [item.callspec.params for item in request.session.items if hasattr(item, "callspec")]
    launches = dict.fromkeys(params["launch"] for params in selected if "launch" in params)
    # Waiting kernels of all the jobs must fit on the one GPU together.
    with ThreadPoolExecutor(int(os.environ.get("LAUNCHES_AT_ONCE", 3))) as pool:
        list(pool.map(lambda launch: launch.run(), launches))
    # A passing check's output would otherwise be lost.
    if folder := os.environ.get("LAUNCH_LOGS"):
        with open(os.path.join(folder, "clients.log"), "a") as file:
            for launch in launches:
                for rank, log in enumerate(launch.logs):
                    print(f"==== {launch.name}, rank {rank}\n{log[-20_000:]}", file=file)
