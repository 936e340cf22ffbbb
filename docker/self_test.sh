#!/usr/bin/env bash
# An image's test of itself. It runs while the image is built, and later as `self-test`.
set -euo pipefail
ci=$(dirname "$(readlink -f "$0")")/..
row=$("$ci/docker/toolchain.py" env "$ROW")
eval "$row"
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"

echo "== the NCCL that builds will find agrees with its header"
allfold check ${ROW_CUDA:+--cuda "$ROW_CUDA"}

echo "== and a header of another version would be noticed"
sed -E 's/(define +NCCL_MINOR +)[0-9]+/\11/' "$NCCL_ROOT/include/nccl.h" >nccl.h
status=0
allfold check --header nccl.h --library "$NCCL_ROOT/lib/libnccl.so" >/dev/null 2>&1 || status=$?
((status == 1))

echo "== Rust builds a program"
echo 'fn main() {}' | rustc -o rust -
./rust
cargo --version

if [[ $ROW_CUDA ]]; then
    echo "== a kernel compiles to PTX ISA $ROW_PTX_ISA and assembles"
    printf '%s\n' 'extern "C" __attribute__((global)) void twice(float* x) { *x += *x; }' >probe.cu
    "$ci/docker/cuda_compile.py" "$ROW_COMPILER" probe.cu probe.ptx --sm "${ROW_SM%% *}" --ptx-isa "$ROW_PTX_ISA"
    "$ROW_ASSEMBLER/bin/ptxas" --gpu-name "sm_${ROW_SM##* }" probe.ptx --output-file probe.cubin
fi

"$ci/tests/rows/run.sh" "$ROW" "$NCCL_ROOT"
