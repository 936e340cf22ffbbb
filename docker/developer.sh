#!/usr/bin/env bash
# Turn the CI image into the development one: `developer.sh USER_ID`.
set -euo pipefail

apt-get -qq update
DEBIAN_FRONTEND=noninteractive apt-get -qq install -y --no-install-recommends \
    gdb less procps strace sudo >/dev/null
rm -rf /var/lib/apt/lists/* /var/cache/apt/*

useradd --create-home --shell /bin/bash --uid "$1" developer
# ci/test installs the Debian packages that it needs.
echo 'developer ALL=(root) NOPASSWD: ALL' >/etc/sudoers.d/developer
chmod 440 /etc/sudoers.d/developer
# `cargo xtask` adds toolchains on first use, whichever user id an editor gives the developer.
chmod 1777 "$TOOLCHAINS_DIR"
