"""Tests of compare.py. Host mode runs for real, and GPU mode on stand-ins for NVIDIA's tools."""

import json
import os
import shutil
import signal
import subprocess
import sys
import time
import xml.etree.ElementTree
from pathlib import Path

import pytest

HERE = Path(__file__).resolve().parent
COMPARE = [sys.executable, str(HERE / "compare.py")]


def compare(*arguments):
    command = [*COMPARE, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=600, check=False)


def script(path, body):
    path.write_text(f"#!/bin/sh\n{body}\n")
    path.chmod(0o755)
    return path


def test_every_collective_against_a_real_mpi(tmp_path):
    """ALLFOLD is the built command, the library lies beside it, and an MPI is on the PATH."""
    options = (
        "--rows shm:2,shm:64 --collectives all --types all --sizes 6,5K --rounds 1 --seconds 0"
    )
    command = Path(os.environ["ALLFOLD"])
    ours = ["--allfold", command, "--library", command.with_name("libnccl.so")]
    done = compare("host", *ours, "--out", tmp_path, *options.split())
    assert done.returncode == 0, done.stdout + done.stderr
    report = json.loads((tmp_path / "host.json").read_text())
    assert len(report["cases"]) + len(report["skipped"]) == 28
    for case in report["cases"]:
        ours, peer = (series["median_us"] for series in case["series"][:2])
        assert len(ours) == 2
        assert case["ratios"] == {size: peer[size] / ours[size] for size in ours}
    panels = xml.etree.ElementTree.parse(tmp_path / "host.svg").findall("{*}g")
    assert len(panels) == len(report["cases"]) >= 14


def test_host_bench_notices_a_wrong_result(tmp_path):
    source = shutil.copy(HERE / "host_bench.c", tmp_path)
    text = (HERE / "on_mpi.h").read_text()
    (tmp_path / "on_mpi.h").write_text(text.replace("MPI_Allgather(", "if (0) MPI_Allgather("))
    subprocess.run(["mpicc", "-DWITH_MPI", "-o", tmp_path / "faulty", source], check=True)
    done = subprocess.run(
        ["unshare", "-rn", tmp_path / "faulty", "0", "8"],
        env={**os.environ, "BENCH_COLLECTIVE": "all-gather"},
        capture_output=True,
        text=True,
        timeout=120,
        check=False,
    )
    assert done.returncode != 0 and "wrong result" in done.stderr


@pytest.fixture
def gpu_command(tmp_path, monkeypatch):
    """Gives the arguments for a run whose benchmark program is a shell script."""
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    monkeypatch.chdir(tmp_path)
    script(tmp_path / "nvidia-smi", "echo Stand-in, 1.0")
    control = '[ "$1" ] && line=$1 || read -r line; echo "$line" >> control.log; echo "${SERVER-7}"'
    script(tmp_path / "nvidia-cuda-mps-control", control)
    source = "int ncclGetVersion(int *code) { *code = 23207; return 0; }"
    subprocess.run(["cc", "-shared", "-o", "theirs", "-xc", "-"], input=source.encode(), check=True)
    (tmp_path / "ours").touch()

    def command(body, rows):
        script(tmp_path / "program", body)
        options = "gpu --library ours --nccl theirs --program program --sizes 1M --out ."
        return [*options.split(), "--rows", rows]

    return command


TIMES = """
echo "$3 $NCCL_MAX_CTAS ${CUDA_MPS_PIPE_DIRECTORY##*/}" >> runs.log
case "$*" in *copy*) t=1 ;; *ours*register*) t=2 ;; *ours*) t=8 ;;
             *register*) t=5 ;; *) t=10 ;; esac
echo "bytes 1048576 median_us $t.0"
"""


def test_ratios_are_to_the_peers_ordinary_time(gpu_command):
    done = compare(*gpu_command(TIMES, "mps:4,registered:4,no-mps:2"))
    assert done.returncode == 0, done.stderr
    lines = Path("gpu.md").read_text().splitlines()
    ratios = [line.split("|")[2].strip() for line in lines if "**ratio**" in line]
    assert ratios == ["**1.25** ✗", "**5.00**", "**1.25** ✗"]
    assert "| NCCL 2.32.7, registered | 5.00 |  |" in lines
    assert Path("runs.log").read_text().splitlines() == ["4 16 mps"] * 5 + ["2 32 no-mps"] * 2
    assert Path("control.log").read_text().splitlines()[-1].startswith("quit")


def test_the_median_round_counts(gpu_command):
    body = """case "$*" in *ours*) t=$(head -n 1 times); sed -i 1d times ;; *) t=10 ;; esac
              echo "bytes 1048576 median_us $t.0" """
    arguments = gpu_command(body, "no-mps:2")
    Path("times").write_text("1\n20\n4\n")
    assert "**2.50**" in compare(*arguments, "--rounds", "3").stdout


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("echo bytes 1048576 median_us 1.0; echo wrong result >&2; exit 1", "wrong result"),
        ("exit 0", "it reported sizes []"),
        ("exec sleep 60", "no end after 3 s"),
    ],
)
def test_a_failed_run_gives_no_ratio(gpu_command, fault, message):
    body = f'case "$*" in *ours*) {fault} ;; esac\n{TIMES}'
    done = compare(*gpu_command(body, "no-mps:2"), "--timeout", "3")
    assert done.returncode == 1 and message in done.stdout and "**ratio**" not in done.stdout


def test_a_run_that_missed_mps_is_refused(gpu_command, monkeypatch):
    monkeypatch.setenv("SERVER", "")
    done = compare(*gpu_command(TIMES, "mps:2"))
    assert done.returncode == 1 and "not under MPS" in done.stderr
    assert Path("control.log").read_text().splitlines()[-1].startswith("quit")


def test_a_signal_ends_the_program_and_the_daemon(gpu_command):
    arguments = gpu_command("echo $$ > new; mv new pid; exec sleep 60", "mps:2")
    with subprocess.Popen([*COMPARE, *arguments]) as process:
        while not Path("pid").exists():
            assert process.poll() is None
            time.sleep(0.05)
        process.terminate()
    assert process.returncode == 128 + signal.SIGTERM
    assert not Path("/proc", Path("pid").read_text().strip()).exists()
    assert Path("control.log").read_text().splitlines() == ["-d", "quit"]


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ("--rows=mps", "no host row 'mps'"),
        ("--rows=shm:1", "no host row 'shm:1'"),
        ("--sizes=lots", "write a size as"),
        ("--collectives=sort", "choose from all, all-reduce"),
        ("--mpi=/no/such/prefix", "does not exist"),
    ],
)
def test_bad_options_are_refused(option, message):
    done = compare("host", "--allfold", sys.executable, "--library", sys.executable, option)
    assert done.returncode != 0 and message in done.stderr and "Traceback" not in done.stderr


def table(options):
    options = f"--library ours --nccl theirs --program program {options}"
    command = [sys.executable, HERE / "table.py", *options.split()]
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout.splitlines()


def test_the_table_puts_its_worst_cells_first(gpu_command):
    gpu_command(
        'for word; do case "$3 $word" in "3 cell="*) t=8 ;; *cell=*) t=1 ;; *) continue ;; esac\n'
        'printf "bytes 8 median_us %s.0\\n" $t 4; done',
        "mps",
    )
    lines = table("--ranks 2 3 --sample 3")
    assert lines[0].endswith("6 cells: geometric mean 1.41, worst 0.50, best 4.00, 3 under 1.1")
    assert [line[:12] for line in lines[4:]] == ["| 0.50 | 3 |"] * 3 + ["| 4.00 | 2 |"] * 3


def test_the_table_takes_each_cells_median_of_rounds_with_both_libraries(gpu_command):
    body = """case "$*" in *ours*" queued beside="*theirs*) ;; *) exit 1 ;; esac
              printf 'bytes 8 median_us %s\\n' $(head -n 1 times); sed -i 1d times"""
    gpu_command(body, "mps")
    Path("times").write_text("1 3 5 4\n20 2 9 40\n2 1 3 1\n")
    lines = table("--ranks 2 --sample 2 --rounds 3 --queued --target 0.95")
    assert lines[0].endswith("worst 0.80, best 1.00, 1 under 0.95")
