#!/usr/bin/env bash
# Install the artefacts in target/distrib as users do, outside the checkout and under a path with a
# space, and all-reduce with each. ALL=1 adds the other CPUs, under emulation.
# shellcheck source=ci/setup.sh
source "$(dirname "$0")/../../ci/setup.sh"
need_apt build-essential jq python3-venv valgrind ${ALL:+mmdebstrap qemu-user-static}
source=$PWD
distrib=$source/target/distrib
scratch=$(mktemp -d -t 'allfold release.XXXXXX')
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"
export NCCL_SOCKET_IFNAME=lo
unset LD_LIBRARY_PATH

client=$source/tests/rows/client.c
zig=$("$source/docker/toolchain.py" install packaging)/ziglang/zig
# The promise to test is the one in the wheel's tag.
oldest_glibc=$(basename "$distrib"/allfold-*_x86_64.whl | sed -E 's/.*manylinux_([0-9]+)_([0-9]+)_.*/\1.\2/')
bench=(all-reduce --ranks 2 --sizes '8,1M' --seconds 0.01)

# unpack CPU: the tarball into CPU/tarball and the wheel into CPU/wheel.
unpack() {
    mkdir -p "$1/tarball"
    tar -xzf "$distrib"/allfold-*-"$1"-*.tar.gz -C "$1/tarball" --strip-components=1
    local wheel=("$distrib"/allfold-*_"$1".whl)
    python3 -m zipfile -e "${wheel[0]}" "$1/wheel"
    chmod +x "$1/wheel/allfold/bin/allfold"

    echo "== $1: both hold the same library and command, and the wheel is under 15 MB"
    cmp "$1"/{tarball,wheel/allfold}/lib/libnccl.so.2
    cmp "$1"/{tarball,wheel/allfold}/bin/allfold
    diff -r "$1"/{tarball,wheel/allfold}/include
    [[ -L $1/tarball/lib/libnccl.so && -L $1/tarball/lib/libnccl.so.2 ]]
    [[ -s $1/tarball/LICENSE-MIT && -s $1/tarball/LICENSE-APACHE ]]
    (($(stat -c %s "${wheel[0]}") < 15000000))
    "$source/tests/release/contents.sh" "$distrib" "$1"
}

# on_bare_glibc CPU [EMULATOR...]: run both in a root that holds the oldest glibc and nothing else.
on_bare_glibc() {
    local cpu=$1 root=$scratch/$1 glibc prefix
    shift
    glibc=$("$source/docker/toolchain.py" install "glibc-$oldest_glibc-$cpu")
    cp -a "$glibc"/*/sysroot/lib64 "$root/lib64"
    ln -s lib64 "$root/lib"
    mkdir "$root"/{dev,proc,tmp}
    (($# == 0)) || cp "$(command -v "$1")" "$root/"

    inside() {
        # shellcheck disable=SC2016
        timeout 300 unshare --map-root-user --mount sh -c \
            'mount --rbind /proc "$0/proc" && mount --rbind /dev "$0/dev" && exec chroot "$0" "$@"' "$root" "$@"
    }
    for prefix in /tarball /wheel/allfold; do
        echo "== $cpu: $prefix on a bare glibc $oldest_glibc"
        "$zig" cc -O2 --target="$cpu-linux-gnu.$oldest_glibc" -I"$root$prefix/include" "$client" \
            -L"$root$prefix/lib" -lnccl -Wl,-rpath,"$prefix/lib" -o "$root/client"
        inside ${1:+"/$1"} /client 3
        if [[ -f $root$prefix/lib/libnccl_static.a ]]; then
            "$zig" cc -O2 --target="$cpu-linux-gnu.$oldest_glibc" -I"$root$prefix/include" "$client" \
                "$root$prefix/lib/libnccl_static.a" -lunwind -o "$root/client"
            inside ${1:+"/$1"} /client 2
        fi
        "$zig" cc -O2 --target="$cpu-linux-gnu.$oldest_glibc" -I"$root$prefix/include" \
            "$source/tests/release/both_names.c" -ldl -o "$root/both_names"
        inside ${1:+"/$1"} /both_names "$prefix/lib"
        inside ${1:+"/$1"} "$prefix/bin/allfold" check "$prefix"
        # An emulator is not inherited by the processes that bench starts.
        (($#)) || inside "$prefix/bin/allfold" bench "${bench[@]}"
    done
}

echo "== the checksums cover every artefact"
(cd "$distrib" && sha256sum --check --quiet SHA256SUMS && diff <(printf '%s\n' allfold* | sort) <(cut -c67- SHA256SUMS | sort))

unpack x86_64
echo "== the tarball: its command, and its static library"
tarball=$scratch/x86_64/tarball
timeout 120 "$tarball/bin/allfold" bench "${bench[@]}"
"$source/tests/release/static.sh" "$tarball"

echo "== a program of it runs under Valgrind, which finds no error"
cc -I"$tarball/include" "$client" -L"$tarball/lib" -lnccl -o client
LD_LIBRARY_PATH=$tarball/lib timeout 120 valgrind --quiet --error-exitcode=1 ./client 2

echo "== the wheel, installed"
"$source/tests/release/install.sh" --no-index "$distrib"/allfold-*_x86_64.whl
on_bare_glibc x86_64

echo "== the sdist is a whole workspace"
mkdir sdist
tar -xzf "$distrib"/allfold-*[0-9].tar.gz -C sdist --strip-components=1
(cd sdist && cargo metadata --locked --format-version 1 >/dev/null && test -f dist/pkgconfig/nccl.pc.in)

if [[ ${ALL:-} ]]; then
    unpack aarch64
    on_bare_glibc aarch64 qemu-aarch64-static
    echo "== aarch64: the Python package"
    mmdebstrap --quiet --variant=extract --architectures=arm64 --skip=check/qemu --include=python3 bookworm debian
    PYTHONPATH=$scratch/aarch64/wheel timeout 300 qemu-aarch64-static -L debian debian/usr/bin/python3 \
        "$source/tests/release/all_reduce.py"
fi
