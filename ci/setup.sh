# shellcheck shell=bash
# Sourced by every stage: strict mode, the repository root, and ways to install what a stage needs.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."

CACHE=${XDG_CACHE_HOME:-$HOME/.cache}/allfold
mkdir -p "$CACHE"

# as_root COMMAND...: run it as root, through sudo if need be.
as_root() {
    ((EUID == 0)) || set -- sudo "$@"
    "$@"
}

# alone NAME COMMAND...: run it while no other stage runs a command under that name.
alone() {
    flock 9
    # A daemon that it starts must not keep the lock.
    "${@:2}" 9>&-
} 9>"$CACHE/$1.lock"

# end_of_preparation: a stage that ci/test runs ahead of its turn, to download and compile, ends here.
end_of_preparation() { [[ ! ${PREPARING:-} ]] || exit 0; }

# need_apt PACKAGE...: install those of the Debian packages that are missing.
need_apt() {
    local package missing=()
    for package; do
        [[ $(dpkg-query -W -f '${db:Status-Status}' "$package" 2>/dev/null) == installed ]] || missing+=("$package")
    done
    ((${#missing[@]})) || return 0
    local apt=(alone apt as_root env DEBIAN_FRONTEND=noninteractive apt-get -qq -o DPkg::Lock::Timeout=600)
    "${apt[@]}" update
    "${apt[@]}" install -y --no-install-recommends "${missing[@]}" >/dev/null
}

# install_into VENV REQUIREMENT...
install_into() {
    if [[ ! -x $1/bin/pip ]]; then
        python3 -c 'import ensurepip' 2>/dev/null || need_apt python3 python3-venv
        python3 -m venv --clear "$1"
    fi
    "$1/bin/pip" install --quiet "${@:2}"
}

# need_pip REQUIREMENT...: install into a virtual environment of our own, and put that on PATH.
need_pip() {
    local venv=$CACHE/venv
    alone pip install_into "$venv" "$@"
    [[ $PATH == "$venv/bin:"* ]] || PATH=$venv/bin:$PATH
}

# released_wheel: print the path of the wheel that the release stage left for this CPU.
released_wheel() {
    local wheels=("${ALLFOLD_DISTRIB:-target/distrib}"/allfold-*_"$(uname -m)".whl)
    [[ -f ${wheels[-1]} ]] || { echo "no wheel in target/distrib: run 'ci/test release' first" >&2 && return 1; }
    echo "${wheels[-1]}"
}

# need_release CPU...: build the release, unless target/distrib has one for each of these.
need_release() {
    local cpu
    for cpu; do
        compgen -G "target/distrib/allfold-*-$cpu-*.tar.gz" >/dev/null || cargo xtask release "${@/#/--arch=}"
    done
}

# public_crates: print the names of the crates that are published. Needs jq.
public_crates() {
    cargo metadata --no-deps --format-version 1 | jq -r '.packages[] | select(.publish != []).name'
}

# on_loopback COMMAND...: run it where it can reach only loopback, if this machine allows that.
on_loopback() {
    local isolated=(unshare --net)
    ((EUID == 0)) || isolated+=(--map-root-user)
    # shellcheck disable=SC2016
    isolated+=(sh -c 'PATH=$PATH:/usr/sbin:/sbin ip link set lo up && exec "$@"' sh)
    "${isolated[@]}" true 2>/dev/null || isolated=()
    "${isolated[@]}" "$@"
}
