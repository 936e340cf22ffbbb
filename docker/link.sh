#!/usr/bin/env bash
# Give the toolchains of row ROW the paths that are the same in every image, and tell the loader.
set -euo pipefail
here=$(dirname "$0")
row=$("$here/toolchain.py" env "$ROW")
eval "$row"

if [[ -d /opt/cuda ]]; then
    /opt/cuda/bin/nvcc --version | grep -F "release $ROW_CUDA," || {
        echo "the CUDA installer is not the one for row $ROW" >&2
        exit 1
    }
elif [[ $ROW_CUDA ]]; then
    ln -s "$ROW_COMPILER" /opt/cuda
fi
ln -s "$(command -v "$ROW_CC")" /usr/local/bin/host-gcc
ln -s "$(command -v "$ROW_CXX")" /usr/local/bin/host-g++
ln -s "$here/self_test.sh" /usr/local/bin/self-test

mkdir -p /etc/ld.so.conf.d
echo /opt/allfold/lib >/etc/ld.so.conf.d/allfold.conf
ldconfig
