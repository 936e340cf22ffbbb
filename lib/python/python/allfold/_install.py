"""For build scripts: where the headers and the library are, and whether they agree.

This package's folder is an ordinary prefix, with bin/, include/ and lib/.
"""

from __future__ import annotations

import os
from collections.abc import Iterable

from ._errors import CheckError

PREFIX = os.path.dirname(os.path.abspath(__file__))
COMMAND = os.path.join(PREFIX, "bin", "allfold")


def get_include() -> str:
    """The folder that holds nccl.h and allfold.h."""
    return os.path.join(PREFIX, "include")


def get_library_dir() -> str:
    """The folder that holds the library. Link with ``-lnccl``."""
    return os.path.join(PREFIX, "lib")


def check(
    prefix: str | os.PathLike[str] | None = None,
    *,
    header: str | os.PathLike[str] | None = None,
    library: str | os.PathLike[str] | None = None,
    require: str | None = None,
    cuda: str | None = None,
    binaries: Iterable[str | os.PathLike[str]] = (),
) -> str:
    """Checks that an NCCL header and library, allfold's or NVIDIA's, agree, as ``allfold check``.

    Args:
        prefix: The folder above include/ and lib/. By default, this package's own.
        header: An nccl.h to use in place of the prefix's.
        library: A shared or static library to use in place of the prefix's.
        require: A range that the NCCL version must be in, such as ``">=2.18, <3"``.
        cuda: The CUDA version that the library must suit.
        binaries: Programs or extension modules whose NCCL symbols the library must have.

    Returns:
        The report, with both paths and versions.

    Raises:
        CheckError: They do not agree, or that cannot be told. The message has the mend.
    """
    import subprocess

    if isinstance(binaries, (str, os.PathLike)):
        binaries = [binaries]
    options = [("header", header), ("library", library), ("require", require), ("cuda", cuda)]
    options += [("binary", binary) for binary in binaries]
    flags = [f"--{name}={os.fspath(value)}" for name, value in options if value is not None]
    command = [COMMAND, "check", *flags, "--", os.fspath(PREFIX if prefix is None else prefix)]
    done = subprocess.run(command, capture_output=True, text=True, errors="replace", check=False)
    report = (done.stdout + done.stderr).strip()
    if done.returncode != 0:
        raise CheckError(report)
    return report
