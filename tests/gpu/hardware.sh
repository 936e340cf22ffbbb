# shellcheck shell=bash disable=SC2154 # tests/gpu/run sets the variables
# The parts of the GPU suite for real GPUs. Every rank shares the GPUs that there are, so one is enough.
# The last three parts need the CUDA toolkit, and `clients` pytest and the frameworks that tests/gpu/clients names.

# shellcheck disable=SC2034
parts=(shared threads mps host-memory proxy waiting crowd elastic faults command sanitizer abi clients)

stop_mps() {
    [[ -d $scratch/mps ]] || return 0
    echo quit | CUDA_MPS_PIPE_DIRECTORY=$scratch/mps timeout 30 nvidia-cuda-mps-control
    rm -rf "$scratch/mps"
    unset CUDA_MPS_PIPE_DIRECTORY
}
trap 'stop_mps; rm -rf "$scratch"' EXIT

start_mps() {
    [[ ! -d $scratch/mps ]] || return 0
    mkdir "$scratch/mps"
    export CUDA_MPS_PIPE_DIRECTORY=$scratch/mps
    CUDA_MPS_LOG_DIRECTORY=$scratch/mps nvidia-cuda-mps-control -d || report FAILED 'starting MPS'
}

# Streams that share one of the driver's queues would wait for each other's kernels.
queues=CUDA_DEVICE_MAX_CONNECTIONS=32
quick=(random transfers streams graphs --cases 20)

part_shared() {
    stop_mps
    check "$suite" processes 2 --cases 30
    check "$suite" processes 3 "${quick[@]}"
    check ALLFOLD_STREAM_WAITS=0 "$suite" processes 2 random --cases 10
}

part_threads() {
    stop_mps
    check "$suite" threads 1 --cases 20
    check "$queues" "$suite" threads 2 reductions blanks huge
    check "$queues" "$suite" threads 8 "${quick[@]}"
    check "$queues" "$suite" one-thread 4 --cases 40
}

part_mps() {
    start_mps
    logs "in place" "$suite" processes 2 registered one-launch signals --cases 20
    for ranks in 4 7; do check "$suite" processes $ranks --cases 40; done
    # MPS has too few queues for this many clients at their default.
    check CUDA_DEVICE_MAX_CONNECTIONS=2 "$suite" processes 11 "${quick[@]}" groups
}

part_host-memory() {
    start_mps
    logs "in host memory" NCCL_P2P_DISABLE=1 "$suite" processes 3 "${quick[@]}" buffering pending joining exit
    # Here there is no two-shot kernel, so every type and operator reaches the plans' kernels.
    check NCCL_P2P_DISABLE=1 "$suite" --divide 4 processes 3 reductions
    logs "in host memory" NCCL_P2P_LEVEL=LOC "$suite" processes 2 short
    logs "in device memory" NCCL_P2P_LEVEL=NVL "$suite" processes 2 short
    logs "by CUDA IPC" NCCL_CUMEM_ENABLE=0 "$suite" processes 3 "${quick[@]}" buffering
}

part_proxy() {
    start_mps
    check "$suite" processes 4 --per-host 2 reductions aligned "${quick[@]}" disagreement abort
    check "$suite" processes 5 --per-host 3 "${quick[@]}"
    check NCCL_SOCKET_NTHREADS=3 "$suite" processes 6 --per-host 1 random transfers --cases 20
}

part_waiting() {
    start_mps
    check "$suite" processes 2 buffering long-group pending joining graph-memory leaks leaving exit
    check "$suite" processes 4 buffering long-group pending joining leaks
    check "$suite" processes 2 --per-host 1 buffering long-group pending joining signals leaving exit
    check "$suite" processes 4 --per-host 2 buffering leaving
    stop_mps
    check "$suite" processes 2 buffering pending joining graph-memory exit
    check "$queues" "$suite" threads 2 buffering long-group pending joining
}

part_crowd() {
    start_mps
    check "$suite" processes 2 crowd --cases 30
    check "$suite" processes 4 crowd --cases 30
    check "$suite" processes 8 crowd --cases 10
    check "$suite" processes 4 --per-host 2 crowd --cases 10
    stop_mps
    check "$suite" processes 2 crowd --cases 10
    check "$queues" "$suite" threads 2 crowd --cases 10
}

part_elastic() {
    local all=(puts suspension growth recorder --cases 18)
    start_mps
    check "$suite" processes 4 "${all[@]}"
    check "$suite" processes 3 --per-host 2 "${all[@]}"
    check NCCL_P2P_DISABLE=1 "$suite" processes 2 "${all[@]}"
    check NCCL_CUMEM_ENABLE=0 "$suite" processes 2 "${all[@]}"
    stop_mps
    check "$suite" processes 3 "${all[@]}" signaller-death
    check "$suite" processes 2 --per-host 1 puts signaller-death --cases 9
    check "$queues" "$suite" threads 2 "${all[@]}"
}

part_faults() {
    start_mps
    check "$suite" processes 2 abort revoke
    check "$suite" processes 3 disagreement abort share
    stop_mps
    check "$suite" processes 3 disagreement abort death
    check "$suite" processes 3 --per-host 1 death
    check "$suite" processes 2 stall
    check "$suite" processes 2 --per-host 1 stall unreceived
    check "$suite" threads 1 reset fault
    check "$suite" processes 2 cycles --cases "${CYCLES:-100}"
}

part_command() {
    start_mps
    check "$built/allfold" bench --device cuda -n 2
    check "$built/allfold" bench all-gather --device cuda -n 3 --register
}

part_sanitizer() {
    stop_mps
    local sanitize=(compute-sanitizer --target-processes all --error-exitcode 1 --report-api-errors no)
    check "${sanitize[@]}" "$suite" processes 2 random transfers --cases 12
    check ALLFOLD_STREAM_WAITS=0 "${sanitize[@]}" "$suite" processes 3 registered --cases 12
    for tool in racecheck synccheck; do
        check ALLFOLD_STREAM_WAITS=0 "${sanitize[@]}" --tool $tool "$suite" processes 2 short
    done
}

part_abi() {
    check nvcc -O3 -arch=native tests/bench/nccl_abi_bench.cu -ldl -o "$scratch/nccl_abi_bench"
    stop_mps
    for ranks in 2 4 8; do
        check "$queues" "$scratch/nccl_abi_bench" "$built/libnccl.so" threads $ranks
        check "$scratch/nccl_abi_bench" "$built/libnccl.so" processes $ranks
    done
}

part_clients() {
    start_mps
    mkdir -p "$scratch/python"
    cp -r lib/python/python/allfold "$scratch/python"
    cp "$built/lib_native.so" "$scratch/python/allfold/_native.abi3.so"
    LIMIT=400 check CLIENT_LIBRARY="$built/libnccl.so" PYTHONPATH="$scratch/python${PYTHONPATH:+:$PYTHONPATH}" \
        python3 -m pytest -q --tb=short -p no:cacheprovider tests/gpu/clients
}
