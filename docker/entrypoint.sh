#!/usr/bin/env bash
# Run the container's command, after saying so if a derived image, a mount or a variable has paired
# nccl.h with another NCCL's library.
if ! report=$(allfold check 2>&1); then
    printf 'WARNING: builds in this container will not find a matching NCCL.\n%s\n' "$report" >&2
fi
exec "$@"
