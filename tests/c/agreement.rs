//! Compiled by the test in `bindings.rs`, with bindgen's reading of the headers at `$HEADERS`.
#![allow(warnings)]

use std::{ffi::*, mem::offset_of};

mod headers {
    include!(env!("HEADERS"));
}
#[path = "../../lib/nccl/src/abi.rs"]
mod ours;

macro_rules! same_constants {
    ($($name:ident)*) => {$(const _: () = assert!(ours::$name as i64 == headers::$name as i64);)*};
}

same_constants! {
    ncclSuccess ncclUnhandledCudaError ncclSystemError ncclInternalError ncclInvalidArgument
    ncclInvalidUsage ncclRemoteError ncclInProgress ncclNumOps ncclMaxRedOp ncclScalarDevice
    ncclNumTypes
    ncclScalarHostImmediate NCCL_API_MAGIC NCCL_SPLIT_NOCOLOR NCCL_SHRINK_DEFAULT NCCL_SHRINK_ABORT
    NCCL_REVOKE_DEFAULT NCCL_SUSPEND_MEM ncclStatGpuMemSuspend ncclStatGpuMemSuspended
    ncclStatGpuMemPersist ncclStatGpuMemTotal NCCL_ENCRYPTION_MODE_NONE NCCL_ENCRYPTION_MODE_PSK
}

// bindgen cannot work out INT_MIN. The C scenarios would fail if the library took it for a value.
const _: () = assert!(ours::NCCL_CONFIG_UNDEF_INT == c_int::MIN);

macro_rules! same_layouts {
    ($($name:ident { $($field:ident)* })*) => {$(const _: () = {
        assert!(size_of::<ours::$name>() == size_of::<headers::$name>());
        assert!(align_of::<ours::$name>() == align_of::<headers::$name>());
        $(assert!(offset_of!(ours::$name, $field) == offset_of!(headers::$name, $field));)*
    };)*};
}

same_layouts! {
    ncclResult_t {} ncclDataType_t {} ncclRedOp_t {} ncclScalarResidence_t {}
    ncclComm_t {} ncclWindow_t {} cudaStream_t {} ncclCommMemStat_t {} ncclParamHandle_t {}
    allfoldDataType_t {} allfoldRedOp_t {}
    ncclUniqueId { internal }
    ncclConfig_t {
        size magic version blocking cgaClusterSize minCTAs maxCTAs netName splitShare trafficClass
        commName collnetEnable CTAPolicy shrinkShare nvlsCTAs
    }
    ncclCollConfig_t {
        size magic version ext minCTAs maxCTAs nvlsCTAs cgaClusterSize algSelection
        forceAlgSelection CTAPolicy userProfilerTag launchCompletionEvent
    }
    ncclSimInfo_t { size magic version estimatedTime }
    ncclWaitSignalDesc_t { opCnt peer sigIdx ctx }
    ncclEncryptionConfig_t { size magic version mode psk }
}

// The table of exports spells its types with their C names, which here mean the headers' own.
use headers::*;

macro_rules! nccl_functions {
    ($($name:ident($($argument:ident: $type:ty),*) -> $answer:ty = $serve:path;)*) => {$(
        const _: unsafe extern "C" fn($($type),*) -> $answer = headers::$name;
    )*};
}
use nccl_functions as allfold_functions;

macro_rules! undeclared_functions {
    ($($any:tt)*) => {};
}
use undeclared_functions as refused_functions;

include!("../../lib/nccl/src/exports.rs");
