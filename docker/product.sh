#!/usr/bin/env bash
# Gather in /product what an image takes from the build context: allfold, from TARBALL or else from
# source; the image's own tests; and NVIDIA's toolkit, if CUDA_INSTALLER names its installer.
set -euo pipefail
cd "$(dirname "$0")/.."
opt=/product/opt

mkdir -p "$opt"/{allfold,ci}
if [[ ${TARBALL:-} ]]; then
    tar -xzf "$TARBALL" -C "$opt/allfold" --strip-components=1 --no-same-owner
else
    CARGO_TARGET_DIR=/tmp/build cargo xtask stage "$opt/allfold"
    rm -rf /tmp/build
fi
cp -R --parents ci/matrix.toml docker tests/rows "$opt/ci"

if [[ ${CUDA_INSTALLER:-} ]]; then
    # Old installers load a Perl module from the current directory, which Perl no longer searches.
    PERL_USE_UNSAFE_INC=1 sh "$CUDA_INSTALLER" --silent --override --toolkit --toolkitpath=/opt/cuda
    mv /opt/cuda "$opt/cuda"
fi
