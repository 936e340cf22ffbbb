#!/usr/bin/env bash
# Build a stand-in for a public base image from Debian's or conda-forge's packages, for networks
# that reach no image registry.
#
#   stand_in.sh TAG debian SUITE CPU        needs mmdebstrap, and for another CPU an emulator
#   stand_in.sh TAG micromamba              the one on PATH
#   stand_in.sh TAG manylinux GLIBC PYTHON  that glibc, and tools where pypa's image has them
set -euo pipefail
tag=$1 kind=$2
root=$(mktemp -d)
trap 'rm -rf "$root"' EXIT
chmod 755 "$root"

import_root() { tar -C "$root" --owner=0 --group=0 -c . | "${DOCKER:-docker}" import "$@" - "$tag"; }

manylinux() {
    local glibc=$1 python=$2 prefix=/opt/stand-in program library
    local tools=$root$prefix minor=${python##*cp3}
    CONDA_OVERRIDE_GLIBC=$glibc micromamba create --yes --quiet --no-rc --override-channels -c conda-forge \
        --always-copy --prefix "$tools" --relocate-prefix "$prefix" \
        "sysroot_linux-64=$glibc" "python=3.$minor" pip gxx_impl_linux-64 \
        bash ca-certificates coreutils diffutils findutils git grep gzip make sed tar
    local sysroot=$tools/x86_64-conda-linux-gnu/sysroot
    rm -rf "$tools"/share/{doc,info,locale,man} "${sysroot:?}"/usr/{share,lib64/locale}
    mkdir -p "$root"/{etc/pki/tls/certs,root,tmp,usr/bin,usr/local/bin,opt/python/"$python"/bin}
    chmod 1777 "$root/tmp"
    cp -a "$sysroot/lib64" "$root/lib64"
    cp -a "$sysroot/sbin/ldconfig" "$root/usr/bin/"
    ln -s usr/bin "$root/bin"
    for library in libgcc_s.so.1 libstdc++.so.6 libz.so.1; do
        cp -L "$tools/lib/$library" "$root/lib64/"
    done
    for program in "$tools"/bin/*; do
        program=${program##*/}
        case $program in
        python* | pip*) ln -s "$prefix/bin/$program" "$root/opt/python/$python/bin/" ;;
        *) ln -sf "$prefix/bin/$program" "$root/usr/bin/${program#x86_64-conda-linux-gnu-}" ;;
        esac
    done
    ln -sf bash "$root/usr/bin/sh"
    ln -s "$prefix/ssl/cacert.pem" "$root/etc/pki/tls/certs/ca-bundle.crt"
    echo 'root:x:0:0::/root:/bin/bash' >"$root/etc/passwd"
    echo 'include ld.so.conf.d/*.conf' >"$root/etc/ld.so.conf"
    import_root --change 'ENV PATH=/usr/local/bin:/usr/bin'
}

case $kind in
debian)
    mmdebstrap --quiet --variant=minbase --format=tar --architectures="$4" --skip=check/qemu \
        --dpkgopt='path-exclude=/usr/share/doc/*' --dpkgopt='path-include=/usr/share/doc/*/copyright' \
        --dpkgopt='path-exclude=/usr/share/locale/*' --dpkgopt=force-unsafe-io "$3" "$root/root.tar"
    # `docker import --platform` of Docker 20.10 marks every image with this machine's CPU.
    printf 'FROM scratch\nADD root.tar /\n' |
        DOCKER_BUILDKIT=1 "${DOCKER:-docker}" build --quiet --platform "linux/$4" --tag "$tag" --file - "$root"
    ;;
micromamba)
    install -D "$(command -v micromamba)" "$root/bin/micromamba"
    import_root
    ;;
manylinux) manylinux "$3" "$4" ;;
*)
    echo "stand_in.sh: no stand-in for '$kind': choose debian, micromamba or manylinux" >&2
    exit 2
    ;;
esac
