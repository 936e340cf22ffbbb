#!/usr/bin/env bash
# The programs that every image has from its base. pypa's images come with them; Debian's get them here.
set -euo pipefail

if command -v apt-get >/dev/null; then
    apt-get -qq update
    DEBIAN_FRONTEND=noninteractive apt-get -qq install -y --no-install-recommends \
        ca-certificates g++ git make pkg-config python3-pip python3-venv >/dev/null
    rm -rf /var/lib/apt/lists/* /var/cache/apt/*
fi
for program in cc c++ git make python3 tar; do
    command -v "$program" >/dev/null || {
        echo "the base image has no $program" >&2
        exit 1
    }
done
