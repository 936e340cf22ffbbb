"""PyTorch's own DistributedTest for Gloo, which the launch has put on allfold.

Its runner starts new processes for every test, which takes minutes. Here the ranks stay. The
argument is how the name of the backend's class starts: Allfold, or ProcessGroupGloo to compare.
"""

import os
import sys
import traceback
import unittest
from datetime import timedelta

from rank import FOLDER, RANK, SIZE, check, meet, run_checks

os.environ.update(
    BACKEND="gloo", MASTER_ADDR="127.0.0.1", TEMP_DIR=str(FOLDER), CUDA_VISIBLE_DEVICES=""
)
(FOLDER / "barrier").mkdir(exist_ok=True)
(FOLDER / "test_dir").mkdir(exist_ok=True)

import torch  # noqa: E402
import torch.distributed as dist  # noqa: E402
from torch.testing._internal.common_distributed import TEST_SKIPS  # noqa: E402
from torch.testing._internal.common_utils import set_rng_seed  # noqa: E402
from torch.testing._internal.distributed import distributed_test as suite  # noqa: E402

# Of a group named "gloo" it wants Gloo's own threads and transport in DDP's log.
UNDER_ITS_OWN_NAME = {"test_ddp_logging_data_cpu"} if sys.argv[1] == "Allfold" else set()


class Tests(suite.TestDistBackend, suite.DistributedTest._DistTestBase):
    pass


def passes(name):
    """False if it needs what is not here, such as a GPU."""
    test = Tests(name)
    test.rank, test.file_name = RANK, str(FOLDER / name)
    if getattr(getattr(Tests, name), "__unittest_skip__", False):
        return False
    # Some tests leave it on.
    os.environ.pop("TORCH_DISTRIBUTED_DEBUG", None)
    dist.set_debug_level(dist.DebugLevel.OFF)
    limit = timedelta(seconds=suite.CUSTOM_PG_TIMEOUT.get(name, 30))
    named = "allfold" if name in UNDER_ITS_OWN_NAME else "gloo"
    dist.init_process_group(named, test.init_method, limit, SIZE, RANK)
    try:
        backend = dist.group.WORLD._get_backend(torch.device("cpu"))
        assert type(backend).__name__.startswith(sys.argv[1])
        meet(f"before-{name}")
        set_rng_seed()
        getattr(Tests, name)(test)
    except unittest.SkipTest:
        return False
    except SystemExit as exit:
        assert exit.code in [skip.exit_code for skip in TEST_SKIPS.values()]
        return False
    finally:
        meet(f"after-{name}")
        if dist.is_initialized():
            dist.destroy_process_group()
    return True


@check
def every_test_that_needs_no_gpu():
    passed, failed = 0, []
    for name in unittest.defaultTestLoader.getTestCaseNames(Tests):
        print(name)
        try:
            passed += passes(name)
        except Exception:
            failed.append(traceback.format_exc())
    print(f"{passed} passed")
    assert not failed, "\n".join(failed)
    assert passed >= 90


run_checks()
