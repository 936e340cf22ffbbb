"""Jobs under real launchers, and the tutorial's training run."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

TUTORIAL = Path(__file__).parents[2] / "lib/python/examples/train.py"
ALLFOLD = [sys.executable, "-m", "allfold"]
TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
TORCHRUN += ["--rdzv-backend=c10d", "--rdzv-endpoint=localhost:0", "--local-addr=127.0.0.1"]


def said(*command):
    environment = {**os.environ, "OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
    environment["HF_HUB_OFFLINE"] = "1"
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.parametrize(
    "launcher",
    [[*ALLFOLD, "run", "-n", "2", "--"], [*TORCHRUN, "--no-python"]],
    ids=["allfold run", "torchrun"],
)
def test_init_joins_the_launchers_job_twice(launcher):
    code = (
        "import allfold, numpy, os\n"
        "for _ in range(2):\n"
        "    with allfold.init(timeout=100) as world:\n"
        "        total = numpy.array([world.rank + 1])\n"
        "        world.all_reduce(total)\n"
        "        os.write(1, b'%d:%d ' % (world.rank, total[0]))\n"
    )
    assert sorted(said(*launcher, sys.executable, "-c", code).split()) == [
        "0:3",
        "0:3",
        "1:3",
        "1:3",
    ]


def test_bench_joins_torchruns_job():
    report = json.loads(
        said(*TORCHRUN, "--no-python", *ALLFOLD, "bench", "--json", "--max-bytes=1K")
    )
    assert report["ranks"] == 2


def test_the_tutorial_ends_with_gloos_weights(tmp_path):
    import torch

    for backend in ("allfold", "gloo"):
        printed = said(*TORCHRUN, TUTORIAL, "--backend", backend, "--save", tmp_path / backend)
        losses = [float(line.split()[-1]) for line in printed.splitlines() if "loss" in line]
        assert losses[-1] < losses[0] / 2
    torch.testing.assert_close(torch.load(tmp_path / "allfold"), torch.load(tmp_path / "gloo"))


def test_a_program_that_names_gloo_or_nothing_runs_on_allfold_only_when_asked():
    code = (
        "import torch, torch.distributed as dist\n"
        "for name in ('gloo', None):\n"
        "    dist.init_process_group(name, store=dist.HashStore(), rank=0, world_size=1)\n"
        "    for group in (dist.group.WORLD, dist.new_group()):\n"
        "        backend = group._get_backend(torch.device('cpu'))\n"
        "        print(dist.get_backend(group), type(backend).__name__[:7])\n"
        "    dist.destroy_process_group()\n"
    )
    plain = said(*ALLFOLD, "exec", sys.executable, "-c", code).split()
    switched = said(*ALLFOLD, "exec", "--gloo", sys.executable, "-c", code).split()
    assert plain[1::2] == ["Process"] * 4 and switched[1::2] == ["Allfold"] * 4
    assert plain[::2] == switched[::2]


def test_torchrun_restarts_a_job_whose_worker_died_before_joining():
    code = (
        "import datetime, os, sys, time, torch, torch.distributed as dist\n"
        "if os.environ['RANK'] == '1':\n"
        "    time.sleep(2)\n"
        "    assert os.environ['TORCHELASTIC_RESTART_COUNT'] == '1'\n"
        "dist.init_process_group('allfold', timeout=datetime.timedelta(seconds=60))\n"
        "dist.barrier()\n"
        "os.write(1, b'joined ')\n"
    )
    printed = said(*TORCHRUN, "--max-restarts=1", "--no-python", sys.executable, "-c", code)
    assert printed.split() == ["joined"] * 2


@pytest.mark.parametrize("library", ["trainer", "accelerate", "lightning"])
def test_an_unchanged_training_library_gives_gloos_losses(library):
    job = [*TORCHRUN, Path(__file__).parent / "programs/trainers.py", library]
    ours, gloos = (
        json.loads(said(*launcher, *job).splitlines()[-1])
        for launcher in ([*ALLFOLD, "exec", "--gloo"], [])
    )
    assert ours["backend"].startswith("Allfold") and gloos["backend"] == "ProcessGroupGloo"
    assert ours["ranks"] == 2 and ours["losses"][-1] < ours["losses"][0] / 2
    assert ours["losses"] == pytest.approx(gloos["losses"], rel=1e-5)


def test_the_manual_shows_the_tutorial_as_it_is():
    assert TUTORIAL.read_text() in (TUTORIAL.parents[3] / "docs/python.md").read_text()


def test_elastic_training_ends_where_an_undisturbed_run_does():
    example = TUTORIAL.with_name("elastic.py")
    lines = said(sys.executable, example, "--failures=30", "--every=0.05").splitlines()
    assert sum(line.startswith("failure ") for line in lines) == 30
    first, last = (float(lines[at].split()[1]) for at in (-12, -2))
    assert last < 0.9 * first and float(lines[-1].split()[-1]) < 1e-4, lines[-13:]
