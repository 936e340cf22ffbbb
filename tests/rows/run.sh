#!/usr/bin/env bash
# Test an installed allfold as one row of the matrix would use it: `run.sh ROW PREFIX`.
# The row's compilers build a client against its CUDA's headers, and the client runs against a
# double of its driver. With `--driver-only` the system's compiler does, and nothing is downloaded.
set -euo pipefail
here=$(dirname "$(readlink -f "$0")")
toolchain=$here/../../docker/toolchain.py
prefix=$(readlink -f "$2")
row=$("$toolchain" env "$1")
eval "$row"
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"
export NCCL_SOCKET_IFNAME=lo

# The number by which CUDA's headers and drivers know a version.
code() { echo $((${1%.*} * 1000 + ${1#*.} * 10)); }

flags=(-Wall -Wextra -Werror -I"$prefix/include")
libraries=(-L"$prefix/lib" -Xlinker -rpath -Xlinker "$prefix/lib" -lnccl -pthread -Xlinker --allow-shlib-undefined)
if [[ ${3:-} == --driver-only ]]; then
    ROW_CC=gcc ROW_CXX=g++
else
    "$toolchain" install "$ROW_NAME" >/dev/null
    if [[ -f $ROW_COMPILER/include/cuda_runtime.h ]]; then
        flags+=(-isystem "$ROW_COMPILER/include" -DEXPECTED_CUDA="$(code "$ROW_CUDA")")
    fi
fi
echo "== $ROW_NAME: a client builds as C and C++ with GCC $("$ROW_CC" -dumpversion)"
"$ROW_CXX" -std=c++17 -x c++ -fsyntax-only "${flags[@]}" "$here/client.c"
"$ROW_CC" -std=c99 "${flags[@]}" "$here/client.c" -o client "${libraries[@]}"

if [[ -z $ROW_CUDA ]]; then
    echo "== $ROW_NAME: it runs with no GPU"
    CUDA_VISIBLE_DEVICES='' timeout 120 ./client 2
    exit
fi

# double CUDA_CODE PTX_ISA SM: build a driver where the loader will look first.
double() {
    "$ROW_CC" -std=gnu99 -Wall -Werror -shared -fPIC -DCUDA="$1" -DPTX_ISA="${2/./}" -DSM="$3" \
        "$here/driver_double.c" -Wl,-soname,libcuda.so.1 -o libcuda.so.1
}
export LD_LIBRARY_PATH=$scratch

for sm in "${ROW_SM%% *}" "${ROW_SM##* }"; do
    echo "== $ROW_NAME: it initialises against a double of that driver, on sm_$sm"
    double "$(code "$ROW_CUDA")" "$ROW_PTX_ISA" "$sm"
    for ranks in 1 2; do
        timeout 120 ./client "$ranks" | tee output
        # Without this, a library that overlooked the GPU would pass.
        grep -q '^driver double: loaded' output
    done
done

if [[ $ROW_CUDA == "$OLDEST_CUDA" ]]; then
    echo "== $ROW_NAME: an older driver is refused, with both versions"
    double 7050 4.3 30
    status=0
    timeout 120 ./client 1 2>output || status=$?
    cat output
    ((status == 1))
    grep -F 7.5 output | grep -qF "$OLDEST_CUDA"
fi
