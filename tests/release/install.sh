#!/usr/bin/env bash
# `pip install` the arguments into a new environment under a path with a space, and use all that
# it installs: the package, the command, and the library by both of its names.
set -euo pipefail
tests=$(readlink -f "$(dirname "$0")/..")
scratch=$(mktemp -d -t 'allfold install.XXXXXX')
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"
export NCCL_SOCKET_IFNAME=lo

python3 -m venv venv
venv/bin/python -m pip install --quiet --no-cache-dir "$@"
timeout 120 venv/bin/python "$tests/release/all_reduce.py"

prefix=$(venv/bin/allfold config --prefix)
venv/bin/allfold check "$prefix"
cc -I"$prefix/include" "$tests/rows/client.c" -L"$prefix/lib" -Wl,-rpath,"$prefix/lib" -lnccl -pthread -o client
timeout 120 ./client 2
venv/bin/python - "$prefix/lib" <<'PYTHON'
import ctypes, sys

libraries = [ctypes.CDLL(f"{sys.argv[1]}/{name}") for name in ("libnccl.so", "libnccl.so.2")]
addresses = {ctypes.cast(library.ncclAllReduce, ctypes.c_void_p).value for library in libraries}
assert len(addresses) == 1, "libnccl.so and libnccl.so.2 load as two libraries"
PYTHON
