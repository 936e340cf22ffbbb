//! The headers' types and constants, under their C names.
//!
//! Enums are plain integers, since a caller may pass any value. This file uses only `std`, so that
//! a test can compile it beside bindgen's reading of the headers.
#![allow(non_camel_case_types, non_snake_case, non_upper_case_globals)]

use std::ffi::{c_char, c_int, c_uint, c_void};

pub(crate) type ncclResult_t = c_uint;
pub(crate) type ncclDataType_t = c_uint;
pub(crate) type ncclRedOp_t = c_uint;
pub(crate) type allfoldDataType_t = c_uint;
pub(crate) type allfoldRedOp_t = c_uint;
pub(crate) type ncclScalarResidence_t = c_uint;
pub(crate) type ncclComm_t = *mut c_void;
pub(crate) type ncclWindow_t = *mut c_void;
pub(crate) type cudaStream_t = *mut c_void;
pub(crate) type ncclCommMemStat_t = c_uint;
pub(crate) type ncclParamHandle_t = *mut c_void;

pub(crate) const ncclSuccess: ncclResult_t = 0;
pub(crate) const ncclUnhandledCudaError: ncclResult_t = 1;
pub(crate) const ncclSystemError: ncclResult_t = 2;
pub(crate) const ncclInternalError: ncclResult_t = 3;
pub(crate) const ncclInvalidArgument: ncclResult_t = 4;
pub(crate) const ncclInvalidUsage: ncclResult_t = 5;
pub(crate) const ncclRemoteError: ncclResult_t = 6;
pub(crate) const ncclInProgress: ncclResult_t = 7;

pub(crate) const ncclNumTypes: ncclDataType_t = 12;
pub(crate) const ncclNumOps: ncclRedOp_t = 5;
pub(crate) const ncclMaxRedOp: ncclRedOp_t = 0x7fff_ffff;
pub(crate) const ncclScalarDevice: ncclScalarResidence_t = 0;
pub(crate) const ncclScalarHostImmediate: ncclScalarResidence_t = 1;

pub(crate) const NCCL_API_MAGIC: c_uint = 0xcafe_beef;
pub(crate) const NCCL_CONFIG_UNDEF_INT: c_int = c_int::MIN;
pub(crate) const NCCL_SPLIT_NOCOLOR: c_int = -1;
pub(crate) const NCCL_SHRINK_DEFAULT: c_int = 0;
pub(crate) const NCCL_SHRINK_ABORT: c_int = 1;
pub(crate) const NCCL_REVOKE_DEFAULT: c_int = 0;
pub(crate) const NCCL_SUSPEND_MEM: c_int = 1;

pub(crate) const NCCL_ENCRYPTION_MODE_NONE: c_int = 0;
pub(crate) const NCCL_ENCRYPTION_MODE_PSK: c_int = 1;

pub(crate) const ncclStatGpuMemSuspend: ncclCommMemStat_t = 0;
pub(crate) const ncclStatGpuMemSuspended: ncclCommMemStat_t = 1;
pub(crate) const ncclStatGpuMemPersist: ncclCommMemStat_t = 2;
pub(crate) const ncclStatGpuMemTotal: ncclCommMemStat_t = 3;

#[derive(Clone, Copy)]
#[repr(C)]
pub(crate) struct ncclUniqueId {
    pub(crate) internal: [u8; 128],
}

/// The layout of 2.27. Other releases have fewer or more fields at the end.
#[repr(C)]
pub(crate) struct ncclConfig_t {
    pub(crate) size: usize,
    pub(crate) magic: c_uint,
    pub(crate) version: c_uint,
    pub(crate) blocking: c_int,
    pub(crate) cgaClusterSize: c_int,
    pub(crate) minCTAs: c_int,
    pub(crate) maxCTAs: c_int,
    pub(crate) netName: *const c_char,
    pub(crate) splitShare: c_int,
    pub(crate) trafficClass: c_int,
    pub(crate) commName: *const c_char,
    pub(crate) collnetEnable: c_int,
    pub(crate) CTAPolicy: c_int,
    pub(crate) shrinkShare: c_int,
    pub(crate) nvlsCTAs: c_int,
}

/// The layout of 2.32. That of 2.31 ends before the event.
#[repr(C)]
pub(crate) struct ncclCollConfig_t {
    pub(crate) size: usize,
    pub(crate) magic: c_uint,
    pub(crate) version: c_uint,
    pub(crate) ext: *mut c_void,
    pub(crate) minCTAs: c_int,
    pub(crate) maxCTAs: c_int,
    pub(crate) nvlsCTAs: c_int,
    pub(crate) cgaClusterSize: c_int,
    pub(crate) algSelection: *const c_char,
    pub(crate) forceAlgSelection: c_int,
    pub(crate) CTAPolicy: c_int,
    pub(crate) userProfilerTag: u64,
    pub(crate) launchCompletionEvent: *mut c_void,
}

#[repr(C)]
pub(crate) struct ncclSimInfo_t {
    pub(crate) size: usize,
    pub(crate) magic: c_uint,
    pub(crate) version: c_uint,
    pub(crate) estimatedTime: f32,
}

#[repr(C)]
pub(crate) struct ncclWaitSignalDesc_t {
    pub(crate) opCnt: c_int,
    pub(crate) peer: c_int,
    pub(crate) sigIdx: c_int,
    pub(crate) ctx: c_int,
}

#[repr(C)]
pub(crate) struct ncclEncryptionConfig_t {
    pub(crate) size: usize,
    pub(crate) magic: c_uint,
    pub(crate) version: c_uint,
    pub(crate) mode: c_int,
    pub(crate) psk: *const c_char,
}

/// From NVIDIA's device API. Our headers leave out this type and those after it.
#[derive(Clone, Copy)]
#[repr(C)]
pub(crate) struct ncclTeam_t {
    pub(crate) nRanks: c_int,
    pub(crate) rank: c_int,
    pub(crate) stride: c_int,
}

/// The start of the layout. The other fields are flags and codes for which zero means "none".
#[repr(C)]
pub(crate) struct ncclCommProperties_t {
    pub(crate) size: usize,
    pub(crate) magic: c_uint,
    pub(crate) version: c_uint,
    pub(crate) rank: c_int,
    pub(crate) nRanks: c_int,
    pub(crate) cudaDev: c_int,
    pub(crate) nvmlDev: c_int,
    device_api_and_gin: [u8; 8],
    pub(crate) nLsaTeams: c_int,
    pub(crate) hostRmaSupport: bool,
}
