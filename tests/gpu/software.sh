# shellcheck shell=bash disable=SC2154 # tests/gpu/run sets the variables
# The parts of the GPU suite for the software GPU, at small sizes. Each rank has a GPU of its own unless a
# check says otherwise. tests/kit/gpu/README.md explains the variables.

# shellcheck disable=SC2034
parts=(collectives peers machines waiting elastic faults)

LD_LIBRARY_PATH=$(tests/kit/gpu/softgpu printenv LD_LIBRARY_PATH) || exit
export LD_LIBRARY_PATH
unset CUDA_VISIBLE_DEVICES
# Other work on the machine slows these GPUs down too.
LIMIT=${LIMIT:-600}

# start CHECK...: runs a check beside the others of its part, up to `at_once` of them.
start() {
    while (($(jobs -rp | wc -l) >= at_once)); do wait -n; done
    "$@" &
}

small=("$suite" --divide 16 --slack 5)
tiny=("$suite" --divide 64 --slack 5)
one_block=SOFTGPU_MULTIPROCESSORS=2
quick=(random transfers streams graphs --cases 12)

part_collectives() {
    at_once=2
    # With one block, these sizes reach the one-shot and the two-shot kernel, and the plans'.
    start check "$one_block" "$suite" --divide 32 --slack 5 processes 3 reductions blanks
    for ranks in 2 3 7; do start check "$one_block" "$suite" --divide 32 --slack 5 processes $ranks aligned; done
    start check "${small[@]}" processes 2 slices short "${quick[@]}" groups one-launch signals
    start check "${small[@]}" processes 5 short "${quick[@]}" groups subsets
    start check "${small[@]}" processes 4 short registered --cases 6
    start check "${small[@]}" processes 8 short "${quick[@]}"
    start check "${tiny[@]}" processes 16 short random transfers groups --cases 12
    start check "${tiny[@]}" threads 35 groups --cases 8
    start check "${small[@]}" threads 1 --cases 8 slices random transfers graphs
    start check "${tiny[@]}" threads 7 slices "${quick[@]}"
    start check "${small[@]}" one-thread 4 --cases 20
    start check SOFTGPU_MULTIPROCESSORS=32 "${small[@]}" processes 3 short random transfers groups one-launch --cases 8
    # Ranks that share GPUs: all one, in turns or under MPS, and two each.
    start logs TimeSliced SOFTGPU_DEVICES=1 "${small[@]}" processes 3 "${quick[@]}"
    start logs Concurrent SOFTGPU_DEVICES=1 SOFTGPU_MPS=1 SOFTGPU_MULTIPROCESSORS=8 "${small[@]}" processes 2 short graphs
    start check SOFTGPU_DEVICES=2 SOFTGPU_MULTIPROCESSORS=8 "${small[@]}" one-thread 4 --cases 10
    start logs "rank 2: the sum is 6" "$built/examples/gpu" 5 0 9
    start logs "gpu, size 4: right" SOFTGPU_DEVICES=4 "$built/allfold" doctor
    start check "$built/allfold" bench --device cuda -n 3 --sizes 8,64K,1M --seconds 0.02
}

part_peers() {
    at_once=2
    local lost="data does not get through"
    start logs "in device memory" "${small[@]}" processes 3 --own-gpu short graphs
    start logs "in place" "${small[@]}" processes 2 --own-gpu registered --cases 4
    start logs "by CUDA IPC" NCCL_CUMEM_ENABLE=0 "${small[@]}" processes 3 --own-gpu short graphs
    start logs "by CUDA IPC" NCCL_CUMEM_ENABLE=0 "${small[@]}" threads 3 short subsets
    start logs "by CUDA IPC" NCCL_CUMEM_ENABLE=0 "${small[@]}" one-thread 3 --cases 3
    start logs "in host memory" NCCL_P2P_DISABLE=1 "${small[@]}" processes 3 short "${quick[@]}"
    start logs "in host memory" SOFTGPU_REFUSE_PEERS=all "${small[@]}" processes 2 --own-gpu short registered --cases 4
    start logs "rank 3 uses host memory for ranks {1}" SOFTGPU_REFUSE_PEERS=1-3 "$one_block" "${tiny[@]}" processes 4 reductions subsets
    start logs "rank 0 uses host memory for ranks {2}" SOFTGPU_REFUSE_PEERS='2>0' "${small[@]}" one-thread 3 --cases 6
    start logs "$lost" SOFTGPU_DROP_PEERS=0-2 "${small[@]}" processes 4 short subsets
    start logs "$lost" SOFTGPU_DROP_PEERS='1>0' NCCL_CUMEM_ENABLE=0 "${small[@]}" threads 2 short
    start logs "in device memory" SOFTGPU_DROP_PEERS=0-1 "${small[@]}" processes 3 short buffering puts suspension registered --cases 4
    # Neither sysfs nor NVML knows these GPUs, so they are within no level that is named.
    start logs "in host memory" NCCL_P2P_LEVEL=PHB "${small[@]}" processes 2 short
}

part_machines() {
    at_once=2
    local tcp=(ALLFOLD_TRANSPORT=tcp)
    start logs Networked "${tcp[@]}" "${small[@]}" processes 2 --per-host 1 short "${quick[@]}"
    start check "$one_block" "${tiny[@]}" processes 4 --per-host 2 reductions
    start check "${tiny[@]}" processes 5 --per-host 3 "${quick[@]}"
    start check "${tiny[@]}" processes 16 --per-host 8 --own-gpu random transfers --cases 8
    start check "${tiny[@]}" processes 9 --per-host 1 short random --cases 8
    start check NCCL_SOCKET_NTHREADS=3 "${small[@]}" processes 6 --per-host 2 short random transfers --cases 12
    start logs "rank 2 uses host memory for ranks {3}" SOFTGPU_DROP_PEERS=2-3 "${small[@]}" processes 4 --per-host 2 short
}

# These and the faults mostly sleep.
part_waiting() {
    at_once=4
    start check "${small[@]}" processes 2 buffering long-group
    start check "${small[@]}" processes 2 --per-host 1 buffering long-group
    start check "${small[@]}" processes 2 --per-host 1 joining signals leaving exit
    start check "${small[@]}" processes 2 pending joining graph-memory leaks leaving exit
    start check NCCL_P2P_DISABLE=1 "${small[@]}" processes 2 buffering joining
    start check NCCL_CUMEM_ENABLE=0 "${small[@]}" threads 2 joining
    # Freeing such memory beside a posted receive ends only if the driver does not wait.
    start check NCCL_CUMEM_ENABLE=0 SOFTGPU_CALLS_WAIT=0 "${small[@]}" threads 2 pending
    start check SOFTGPU_MULTIPROCESSORS=8 "${small[@]}" processes 2 crowd --cases 10
    start check SOFTGPU_MULTIPROCESSORS=16 SOFTGPU_DEVICES=1 SOFTGPU_MPS=1 "${small[@]}" processes 2 crowd --cases 5
}

part_elastic() {
    at_once=3
    local all=(puts suspension growth recorder --cases 12)
    start check "${small[@]}" processes 3 "${all[@]}" signaller-death
    start check "${small[@]}" processes 3 --per-host 2 "${all[@]}" signaller-death
    start check "${small[@]}" threads 2 "${all[@]}"
    start check NCCL_P2P_DISABLE=1 "${small[@]}" processes 2 "${all[@]}"
    start check NCCL_CUMEM_ENABLE=0 "${small[@]}" processes 2 "${all[@]}"
    start check SOFTGPU_DEVICES=1 "${small[@]}" processes 2 puts recorder --cases 12 signaller-death
}

part_faults() {
    at_once=4
    start check "${small[@]}" processes 2 --per-host 1 stall unreceived
    start check "${small[@]}" processes 2 stall
    start check "${small[@]}" processes 3 disagreement abort share death
    start check "${small[@]}" processes 3 --per-host 2 disagreement abort death
    # Ranks that take turns have a launch for each iteration, and an abort must run them all.
    start check SOFTGPU_DEVICES=1 "$suite" --divide 16 --slack 15 processes 2 abort death
    start check "${small[@]}" processes 2 revoke cycles --cases 10
    start check "${small[@]}" threads 1 reset fault
}
