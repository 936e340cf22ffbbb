// Every exported symbol, and the function that serves it. `lib.rs` includes this file under the
// macros of `boundary`; a test includes it under macros that compare it with the headers.

// Declared in nccl.h or allfold.h.
nccl_functions! {
    ncclGetVersion(version: *mut c_int) -> ncclResult_t = version::nccl;
    ncclGetErrorString(result: ncclResult_t) -> *const c_char = last_error::describe;
    ncclGetLastError(comm: ncclComm_t) -> *const c_char = last_error::text;

    ncclGetUniqueId(id: *mut ncclUniqueId) -> ncclResult_t = init::unique_id;
    ncclCommInitRank(comm: *mut ncclComm_t, size: c_int, id: ncclUniqueId, rank: c_int)
        -> ncclResult_t = init::join;
    ncclCommInitRankConfig(comm: *mut ncclComm_t, size: c_int, id: ncclUniqueId, rank: c_int,
        config: *mut ncclConfig_t) -> ncclResult_t = init::join_with_config;
    ncclCommInitRankScalable(comm: *mut ncclComm_t, size: c_int, rank: c_int, id_count: c_int,
        ids: *mut ncclUniqueId, config: *mut ncclConfig_t) -> ncclResult_t = init::join_with_ids;
    ncclCommInitAll(comms: *mut ncclComm_t, size: c_int, devices: *const c_int)
        -> ncclResult_t = init::all;
    ncclCommSplit(comm: ncclComm_t, color: c_int, key: c_int, child: *mut ncclComm_t,
        config: *mut ncclConfig_t) -> ncclResult_t = init::split;
    ncclCommShrink(comm: ncclComm_t, excluded: *mut c_int, excluded_count: c_int,
        child: *mut ncclComm_t, config: *mut ncclConfig_t, flags: c_int)
        -> ncclResult_t = init::shrink;

    ncclCommGetUniqueId(comm: ncclComm_t, id: *mut ncclUniqueId) -> ncclResult_t = init::grow_id;
    ncclCommGrow(comm: ncclComm_t, size: c_int, id: *const ncclUniqueId, rank: c_int,
        child: *mut ncclComm_t, config: *mut ncclConfig_t) -> ncclResult_t = init::grow;
    ncclCommFinalize(comm: ncclComm_t) -> ncclResult_t = close::finalize;
    ncclCommDestroy(comm: ncclComm_t) -> ncclResult_t = close::destroy;
    ncclCommAbort(comm: ncclComm_t) -> ncclResult_t = close::abort;
    ncclCommRevoke(comm: ncclComm_t, flags: c_int) -> ncclResult_t = close::revoke;

    ncclCommSuspend(comm: ncclComm_t, flags: c_int) -> ncclResult_t = suspend::suspend;
    ncclCommResume(comm: ncclComm_t) -> ncclResult_t = suspend::resume;
    ncclCommMemStats(comm: ncclComm_t, statistic: ncclCommMemStat_t, value: *mut u64)
        -> ncclResult_t = suspend::statistic;

    ncclCommGetAsyncError(comm: ncclComm_t, state: *mut ncclResult_t)
        -> ncclResult_t = query::state;
    ncclCommCount(comm: ncclComm_t, size: *mut c_int) -> ncclResult_t = query::size;
    ncclCommUserRank(comm: ncclComm_t, rank: *mut c_int) -> ncclResult_t = query::rank;
    ncclCommCuDevice(comm: ncclComm_t, device: *mut c_int) -> ncclResult_t = query::device;

    ncclMemAlloc(memory: *mut *mut c_void, bytes: usize) -> ncclResult_t = memory::allocate;
    ncclMemFree(memory: *mut c_void) -> ncclResult_t = memory::free;
    ncclCommRegister(comm: ncclComm_t, buffer: *mut c_void, bytes: usize, handle: *mut *mut c_void)
        -> ncclResult_t = memory::register;
    ncclCommDeregister(comm: ncclComm_t, handle: *mut c_void) -> ncclResult_t = memory::deregister;
    ncclCommWindowRegister(comm: ncclComm_t, buffer: *mut c_void, bytes: usize,
        window: *mut ncclWindow_t, flags: c_int) -> ncclResult_t = window::register;
    ncclCommWindowDeregister(comm: ncclComm_t, window: ncclWindow_t)
        -> ncclResult_t = window::deregister;
    ncclWinGetUserPtr(comm: ncclComm_t, window: ncclWindow_t, buffer: *mut *mut c_void)
        -> ncclResult_t = window::buffer;
    ncclGetPeerDevicePointer(window: ncclWindow_t, offset: usize, peer: c_int,
        address: *mut *mut c_void) -> ncclResult_t = window::peer_address;
    ncclPutSignal(source: *const c_void, count: usize, data_type: ncclDataType_t, peer: c_int,
        window: ncclWindow_t, offset: usize, index: c_int, context: c_int, flags: c_uint,
        comm: ncclComm_t, stream: cudaStream_t) -> ncclResult_t = one_sided::put;
    ncclSignal(peer: c_int, index: c_int, context: c_int, flags: c_uint, comm: ncclComm_t,
        stream: cudaStream_t) -> ncclResult_t = one_sided::signal;
    ncclWaitSignal(count: c_int, awaited: *mut ncclWaitSignalDesc_t, comm: ncclComm_t,
        stream: cudaStream_t) -> ncclResult_t = one_sided::wait;

    ncclRedOpCreatePreMulSum(op: *mut ncclRedOp_t, scalar: *mut c_void, data_type: ncclDataType_t,
        residence: ncclScalarResidence_t, comm: ncclComm_t) -> ncclResult_t = operator::create;
    ncclRedOpDestroy(op: ncclRedOp_t, comm: ncclComm_t) -> ncclResult_t = operator::destroy;

    ncclAllReduce(input: *const c_void, output: *mut c_void, count: usize,
        data_type: ncclDataType_t, op: ncclRedOp_t, comm: ncclComm_t, stream: cudaStream_t)
        -> ncclResult_t = collective::all_reduce;
    ncclReduce(input: *const c_void, output: *mut c_void, count: usize, data_type: ncclDataType_t,
        op: ncclRedOp_t, root: c_int, comm: ncclComm_t, stream: cudaStream_t)
        -> ncclResult_t = collective::reduce;
    ncclReduceScatter(input: *const c_void, output: *mut c_void, count: usize,
        data_type: ncclDataType_t, op: ncclRedOp_t, comm: ncclComm_t, stream: cudaStream_t)
        -> ncclResult_t = collective::reduce_scatter;
    ncclAllGather(input: *const c_void, output: *mut c_void, count: usize,
        data_type: ncclDataType_t, comm: ncclComm_t, stream: cudaStream_t)
        -> ncclResult_t = collective::all_gather;
    ncclBroadcast(input: *const c_void, output: *mut c_void, count: usize,
        data_type: ncclDataType_t, root: c_int, comm: ncclComm_t, stream: cudaStream_t)
        -> ncclResult_t = collective::broadcast;
    ncclBcast(buffer: *mut c_void, count: usize, data_type: ncclDataType_t, root: c_int,
        comm: ncclComm_t, stream: cudaStream_t) -> ncclResult_t = collective::broadcast_in_place;
    ncclAlltoAll(input: *const c_void, output: *mut c_void, count: usize,
        data_type: ncclDataType_t, comm: ncclComm_t, stream: cudaStream_t)
        -> ncclResult_t = collective::all_to_all;
    ncclGather(input: *const c_void, output: *mut c_void, count: usize, data_type: ncclDataType_t,
        root: c_int, comm: ncclComm_t, stream: cudaStream_t) -> ncclResult_t = collective::gather;
    ncclScatter(input: *const c_void, output: *mut c_void, count: usize, data_type: ncclDataType_t,
        root: c_int, comm: ncclComm_t, stream: cudaStream_t) -> ncclResult_t = collective::scatter;
    ncclSend(input: *const c_void, count: usize, data_type: ncclDataType_t, peer: c_int,
        comm: ncclComm_t, stream: cudaStream_t) -> ncclResult_t = collective::send;
    ncclRecv(output: *mut c_void, count: usize, data_type: ncclDataType_t, peer: c_int,
        comm: ncclComm_t, stream: cudaStream_t) -> ncclResult_t = collective::receive;

    ncclAllReduceConfig(input: *const c_void, output: *mut c_void, count: usize,
        data_type: ncclDataType_t, op: ncclRedOp_t, comm: ncclComm_t, stream: cudaStream_t,
        config: *const ncclCollConfig_t) -> ncclResult_t = collective::all_reduce_with;
    ncclReduceConfig(input: *const c_void, output: *mut c_void, count: usize,
        data_type: ncclDataType_t, op: ncclRedOp_t, root: c_int, comm: ncclComm_t,
        stream: cudaStream_t, config: *const ncclCollConfig_t)
        -> ncclResult_t = collective::reduce_with;
    ncclReduceScatterConfig(input: *const c_void, output: *mut c_void, count: usize,
        data_type: ncclDataType_t, op: ncclRedOp_t, comm: ncclComm_t, stream: cudaStream_t,
        config: *const ncclCollConfig_t) -> ncclResult_t = collective::reduce_scatter_with;
    ncclAllGatherConfig(input: *const c_void, output: *mut c_void, count: usize,
        data_type: ncclDataType_t, comm: ncclComm_t, stream: cudaStream_t,
        config: *const ncclCollConfig_t) -> ncclResult_t = collective::all_gather_with;
    ncclBroadcastConfig(input: *const c_void, output: *mut c_void, count: usize,
        data_type: ncclDataType_t, root: c_int, comm: ncclComm_t, stream: cudaStream_t,
        config: *const ncclCollConfig_t) -> ncclResult_t = collective::broadcast_with;
    ncclAlltoAllConfig(input: *const c_void, output: *mut c_void, count: usize,
        data_type: ncclDataType_t, comm: ncclComm_t, stream: cudaStream_t,
        config: *const ncclCollConfig_t) -> ncclResult_t = collective::all_to_all_with;
    ncclGatherConfig(input: *const c_void, output: *mut c_void, count: usize,
        data_type: ncclDataType_t, root: c_int, comm: ncclComm_t, stream: cudaStream_t,
        config: *const ncclCollConfig_t) -> ncclResult_t = collective::gather_with;
    ncclScatterConfig(input: *const c_void, output: *mut c_void, count: usize,
        data_type: ncclDataType_t, root: c_int, comm: ncclComm_t, stream: cudaStream_t,
        config: *const ncclCollConfig_t) -> ncclResult_t = collective::scatter_with;

    ncclGroupStart() -> ncclResult_t = group::start;
    ncclGroupEnd() -> ncclResult_t = group::end;
    ncclGroupSimulateEnd(info: *mut ncclSimInfo_t) -> ncclResult_t = group::simulate_end;

    ncclSetEncryption(config: *const ncclEncryptionConfig_t) -> ncclResult_t = encryption::set;

    ncclParamBind(handle: *mut ncclParamHandle_t, key: *const c_char) -> ncclResult_t = parameters::bind;
    ncclParamGetI8(handle: ncclParamHandle_t, value: *mut i8) -> ncclResult_t = parameters::integer;
    ncclParamGetI16(handle: ncclParamHandle_t, value: *mut i16) -> ncclResult_t = parameters::integer;
    ncclParamGetI32(handle: ncclParamHandle_t, value: *mut i32) -> ncclResult_t = parameters::integer;
    ncclParamGetI64(handle: ncclParamHandle_t, value: *mut i64) -> ncclResult_t = parameters::integer;
    ncclParamGetU8(handle: ncclParamHandle_t, value: *mut u8) -> ncclResult_t = parameters::integer;
    ncclParamGetU16(handle: ncclParamHandle_t, value: *mut u16) -> ncclResult_t = parameters::integer;
    ncclParamGetU32(handle: ncclParamHandle_t, value: *mut u32) -> ncclResult_t = parameters::integer;
    ncclParamGetU64(handle: ncclParamHandle_t, value: *mut u64) -> ncclResult_t = parameters::integer;
    ncclParamGetStr(handle: ncclParamHandle_t, value: *mut *const c_char) -> ncclResult_t = parameters::string;
    ncclParamGet(handle: ncclParamHandle_t, value: *mut c_void, room: c_int, length: *mut c_int)
        -> ncclResult_t = parameters::bytes;
    ncclParamGetParameter(key: *const c_char, value: *mut *const c_char, length: *mut c_int)
        -> ncclResult_t = parameters::by_key;
    ncclParamGetAllParameterKeys(keys: *mut *mut *const c_char, count: *mut c_int)
        -> ncclResult_t = parameters::keys;
    ncclParamDumpAll() -> () = parameters::dump;
}

allfold_functions! {
    allfoldGetVersion(version: *mut c_int) -> ncclResult_t = version::allfold;
    allfoldGetVersionString() -> *const c_char = version::marker;
    allfoldCheckHeaderVersion(version: c_int) -> ncclResult_t = version::check_header;
    allfoldBarrier(comm: ncclComm_t) -> ncclResult_t = collective::barrier;
    allfoldCommRecover(comm: ncclComm_t, survivors: *mut ncclComm_t, gone: *mut c_int, count: *mut c_int) -> ncclResult_t = init::recover;
    allfoldCommOverruleQuorum(comm: ncclComm_t) -> ncclResult_t = init::overrule_quorum;

    allfoldAllReduce(input: *const c_void, output: *mut c_void, count: usize,
        data_type: allfoldDataType_t, op: allfoldRedOp_t,
        comm: ncclComm_t, stream: cudaStream_t) -> ncclResult_t = own_collectives::all_reduce;
    allfoldReduce(input: *const c_void, output: *mut c_void, count: usize,
        data_type: allfoldDataType_t, op: allfoldRedOp_t, root: c_int,
        comm: ncclComm_t, stream: cudaStream_t) -> ncclResult_t = own_collectives::reduce;
    allfoldReduceScatter(input: *const c_void, output: *mut c_void, count: usize,
        data_type: allfoldDataType_t, op: allfoldRedOp_t,
        comm: ncclComm_t, stream: cudaStream_t) -> ncclResult_t = own_collectives::reduce_scatter;
    allfoldScan(input: *const c_void, output: *mut c_void, count: usize,
        data_type: allfoldDataType_t, op: allfoldRedOp_t,
        comm: ncclComm_t, stream: cudaStream_t) -> ncclResult_t = own_collectives::scan;
    allfoldExclusiveScan(input: *const c_void, output: *mut c_void, count: usize,
        data_type: allfoldDataType_t, op: allfoldRedOp_t,
        comm: ncclComm_t, stream: cudaStream_t) -> ncclResult_t = own_collectives::exclusive_scan;
    allfoldAllGatherv(input: *const c_void, count: usize,
        output: *mut c_void, counts: *const usize, displacements: *const usize,
        data_type: allfoldDataType_t,
        comm: ncclComm_t, stream: cudaStream_t) -> ncclResult_t = own_collectives::all_gather_v;
    allfoldReduceScatterv(input: *const c_void, counts: *const usize, displacements: *const usize,
        output: *mut c_void, count: usize, data_type: allfoldDataType_t, op: allfoldRedOp_t,
        comm: ncclComm_t, stream: cudaStream_t) -> ncclResult_t = own_collectives::reduce_scatter_v;
    allfoldAlltoAllv(input: *const c_void, input_counts: *const usize, input_displacements: *const usize,
        output: *mut c_void, output_counts: *const usize, output_displacements: *const usize,
        data_type: allfoldDataType_t,
        comm: ncclComm_t, stream: cudaStream_t) -> ncclResult_t = own_collectives::all_to_all_v;
    allfoldGatherv(input: *const c_void, count: usize,
        output: *mut c_void, counts: *const usize, displacements: *const usize,
        data_type: allfoldDataType_t, root: c_int,
        comm: ncclComm_t, stream: cudaStream_t) -> ncclResult_t = own_collectives::gather_v;
    allfoldScatterv(input: *const c_void, counts: *const usize, displacements: *const usize,
        output: *mut c_void, count: usize, data_type: allfoldDataType_t, root: c_int,
        comm: ncclComm_t, stream: cudaStream_t) -> ncclResult_t = own_collectives::scatter_v;
}

// Only programs built with NVIDIA's newer headers know these.
undeclared_functions! {
    ncclCommQueryProperties(comm: ncclComm_t, properties: *mut ncclCommProperties_t)
        -> ncclResult_t = device_api::properties;
    ncclTeamWorld(comm: ncclComm_t) -> ncclTeam_t = device_api::world_team;
    ncclTeamRail(comm: ncclComm_t) -> ncclTeam_t = device_api::world_team;
    ncclTeamLsa(comm: ncclComm_t) -> ncclTeam_t = device_api::own_team;
    ncclTeamCft(comm: ncclComm_t, mode: c_int) -> ncclTeam_t = device_api::own_team_in_mode;
    ncclTeamCftMultimem(comm: ncclComm_t) -> ncclTeam_t = device_api::own_team;
    ncclTeamRankToWorld(comm: ncclComm_t, team: ncclTeam_t, rank: c_int)
        -> c_int = device_api::rank_in_world;
    ncclTeamRankToLsa(comm: ncclComm_t, team: ncclTeam_t, rank: c_int)
        -> c_int = device_api::rank_in_own_team;
    ncclLLA2ACalcSlots(count: c_int, element_bytes: c_int) -> c_int = device_api::slots;

    ncclResetDebugInit() -> () = query::nothing_to_do;
    ncclResetDebugInitInternal() -> () = query::nothing_to_do;
}

// Clients bind these at load or look them up, and call them only for a feature that was asked for.
refused_functions! {
    "NVIDIA's device API":
        ncclDevCommCreate ncclDevCommDestroy ncclGetCftDeviceLeInfo ncclGetLsaDevicePointer
        ncclGetLsaMultimemDevicePointer ncclGetMultimemDeviceLeInfo ncclGetMultimemDevicePointer
        ncclGetPeerDeviceLeInfo ncclGinBarrierCreateRequirement
        ncclGinInboxA2ACreateRequirement ncclGinOutboxCreateRequirement ncclLLA2ACreateRequirement
        ncclLsaBarrierCreateRequirement;
}
