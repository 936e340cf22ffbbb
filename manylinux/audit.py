#!/usr/bin/env python3
"""Fail unless auditwheel agrees with a wheel's platform tag: `audit.py WHEEL`.

A build backend writes whatever tag it is told, without looking at the libraries that it includes.
"""

import json
import subprocess
import sys
from pathlib import Path


def glibc_and_cpu(tag: str) -> tuple[list[int], str]:
    """Take a manylinux tag apart."""
    _, major, minor, cpu = tag.split("_", 3)
    return [int(major), int(minor)], cpu


def main(wheel: Path) -> None:
    """Compare the tag in the file's name with the one that its contents earn."""
    show = [sys.executable, "-m", "auditwheel", "show", "--json", str(wheel)]
    report = json.loads(subprocess.run(show, stdout=subprocess.PIPE, check=True).stdout)
    claimed, earned = wheel.stem.rsplit("-", 1)[1], report["overall_tag"]
    if earned.startswith("manylinux_"):
        (promised, cpu), (needed, found_cpu) = glibc_and_cpu(claimed), glibc_and_cpu(earned)
        if needed <= promised and cpu == found_cpu and not report["external_libs"]:
            print(f"auditwheel finds {wheel.name} fit for {earned}")
            return
    print(json.dumps(report, indent=1))
    sys.exit(f"{wheel.name} is tagged {claimed}, but auditwheel finds {earned}")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
