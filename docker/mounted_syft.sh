#!/bin/sh
# Run syft from its stage, mounted at /mnt, with that stage's C library: an image for another CPU
# has none that syft can use.
libraries=/mnt/usr/lib/x86_64-linux-gnu
exec $libraries/ld-linux-x86-64.so.2 --library-path $libraries /mnt/opt/toolchains/syft/bin/syft "$@"
