"""Moves this program into a network namespace that has only loopback.

The peers' launchers listen on every interface that they can see.
"""

from __future__ import annotations

import fcntl
import os
import socket
import struct
import subprocess
import sys

# Holds the namespace that we came from.
MARK = "BENCH_OUTER_NETWORK"
SIOCSIFFLAGS, IFF_UP = 0x8914, 0x1


def isolate() -> None:
    """Starts the program again if it must, so call this before anything with an effect."""
    current = os.readlink("/proc/self/ns/net")
    if os.environ.get(MARK, current) == current:
        unshare = ["unshare", "--net", *(["--map-root-user"] if os.geteuid() else [])]
        if subprocess.run([*unshare, "true"], check=False).returncode:
            raise OSError("cannot make a network namespace; --shared-network runs without one")
        os.execvpe(unshare[0], [*unshare, sys.executable, *sys.argv], {**os.environ, MARK: current})
    with socket.socket() as handle:
        fcntl.ioctl(handle, SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", IFF_UP))
