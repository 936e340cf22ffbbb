#!/usr/bin/env bash
# `pip install` the arguments into a new environment under a path with a space, and use all that
# it installs: the package, the command, its manual, and the library by both of its names.
set -euo pipefail
tests=$(readlink -f "$(dirname "$0")/..")
scratch=$(mktemp -d -t 'allfold install.XXXXXX')
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"
export NCCL_SOCKET_IFNAME=lo

python3 -m venv venv
venv/bin/python -m pip install --quiet --no-cache-dir "$@"
timeout 120 venv/bin/python "$tests/release/all_reduce.py"

[[ -s venv/share/man/man1/allfold.1 && -s venv/share/bash-completion/completions/allfold ]]

# A framework that pins an NCCL which no index has. pip must find nothing amiss afterwards either.
mkdir -p framework-1.dist-info
printf '%s\n' 'Metadata-Version: 2.1' 'Name: framework' 'Version: 1' \
    'Requires-Dist: nvidia-nccl-cu99==9.8.7; platform_system == "Linux"' >framework-1.dist-info/METADATA
printf '%s\n' 'Wheel-Version: 1.0' 'Root-Is-Purelib: true' >framework-1.dist-info/WHEEL
touch framework-1.dist-info/RECORD
python3 -m zipfile --create framework-1-py3-none-any.whl framework-1.dist-info
rm -r framework-1.dist-info
venv/bin/python -m allfold.pip_install --quiet --no-index --find-links . framework
venv/bin/python -m pip check
venv/bin/python -m pip freeze | grep -x 'nvidia-nccl-cu99==9.8.7+allfold'

prefix=$(venv/bin/allfold config --prefix)
venv/bin/allfold check "$prefix"
{ venv/bin/allfold doctor || true; } | grep 'machine code for sm .*90'
cc -I"$prefix/include" "$tests/rows/client.c" -L"$prefix/lib" -Wl,-rpath,"$prefix/lib" -lnccl -pthread -o client
timeout 120 ./client 2
# With everything bound at the start, and the preloaded file in the place of libnccl.so.2.
LD_BIND_NOW=1 LD_LIBRARY_PATH=$prefix/lib LD_PRELOAD=libnccl.so timeout 120 ./client 2
cc -I"$prefix/include" "$tests/release/both_names.c" -ldl -o both_names
timeout 120 ./both_names "$prefix/lib"
timeout 120 ./both_names "$prefix/lib" swapped
