"""The checks of the programs that run as several processes."""

from pathlib import Path

import pytest

from ranks import Launch, each_check

PROGRAMS = Path(__file__).parent / "programs"
OVER_TCP = {"ALLFOLD_TRANSPORT": "tcp"}

LAUNCHES = [
    Launch(PROGRAMS / "arrays.py", 3, "numpy"),
    Launch(PROGRAMS / "arrays.py", 2, "dlpack", environment=OVER_TCP),
    Launch(PROGRAMS / "arrays.py", 2, "torch"),
    Launch(PROGRAMS / "objects.py", 3),
    Launch(PROGRAMS / "elastic.py", 3, "numpy"),
    Launch(PROGRAMS / "elastic.py", 4, "numpy", environment=OVER_TCP),
    Launch(PROGRAMS / "faults.py", 3, "shm"),
    Launch(PROGRAMS / "faults.py", 3, "tcp", environment=OVER_TCP),
    Launch(PROGRAMS / "distributed.py", 3, "allfold", "cpu", seconds=400),
    Launch(PROGRAMS / "backend.py", 2),
    Launch(PROGRAMS / "messages.py", 3, "shm"),
    Launch(PROGRAMS / "messages.py", 3, "tcp", environment=OVER_TCP),
    Launch(PROGRAMS / "libraries.py", 3, seconds=400),
]


@pytest.mark.parametrize(**each_check(LAUNCHES))
def test(launch, check):
    if problems := launch.problems(check):
        pytest.fail(problems, pytrace=False)


def test_a_check_that_fails_or_is_never_reached_is_reported(tmp_path):
    program = tmp_path / "program.py"
    program.write_text(
        "import os\nfrom rank import RANK, check, run_checks\n"
        "@check\ndef passes(): pass\n"
        "@check\ndef fails(): assert RANK == 0, 'on purpose'\n"
        "@check\ndef quits(): os._exit(3)\n"
        "@check\ndef is_late(): pass\n"
        "run_checks()\n"
    )
    launch = Launch(program, 2)
    passes, fails, quits, is_late, exits = map(launch.problems, launch.checks())
    assert not passes and fails.startswith("rank 1") and "on purpose" in fails
    assert "status 3" in quits and "before this check" in is_late and "status 3" in exits
