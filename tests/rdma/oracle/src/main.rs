//! Regenerates lib/transport/src/rdma/verbs/sys/ from the installed `<infiniband/verbs.h>`:
//!
//! ```text
//! cargo run --manifest-path tests/rdma/oracle/Cargo.toml
//! ```
//!
//! Only what the verbs layer names is generated. The output holds no sizes or offsets, so it is
//! the same for x86-64 and AArch64.

use std::{error::Error, fs, path::Path, process::Command};

use bindgen::{Builder, CodegenConfig, EnumVariation};

const FUNCTIONS: &str = "ibv_(get_device_(list|name)|free_device_list|(open|close)_device|query_port\
    |(de)?alloc_pd|(de)?reg_mr|(create|destroy)_(comp_channel|cq|qp)|modify_qp|(get_cq_event|ack_cq_events)\
    |wc_status_str|(get|ack)_async_event|event_type_str)";

const TYPES: &str = "ibv_(context(_ops)?|port_(attr|state)|pd|mr|comp_channel|cq|wc|sge|(send|recv)_wr|mw_bind_info\
    |qp(_attr|_init_attr|_cap)?|ah_attr|global_route|gid\
    |async_event|event_type|access_flags|mtu|qp_(attr_mask|state|type)|send_flags|wc_status|wr_opcode)";

/// Types that are only ever behind a pointer.
const OPAQUE: [&str; 9] = [
    "ibv_ah",
    "ibv_device",
    "ibv_device_attr",
    "ibv_mw",
    "ibv_mw_bind",
    "ibv_srq",
    "ibv_srq_attr",
    "ibv_wq",
    "_compat_ibv_port_attr",
];

/// Enums none of whose constants is used.
const PLAIN: [&str; 3] = ["ibv_mig_state", "ibv_mw_type", "ibv_wc_opcode"];

fn builder() -> Builder {
    bindgen::builder()
        .header_contents("verbs.h", "#include <infiniband/verbs.h>")
        .allowlist_recursively(false)
        .default_enum_style(EnumVariation::Consts)
        .prepend_enum_name(false)
        .ctypes_prefix("ffi")
        .derive_debug(false)
        .derive_copy(false)
        .generate_comments(false)
        .layout_tests(false)
}

fn main() -> Result<(), Box<dyn Error>> {
    let folder =
        Path::new(env!("CARGO_MANIFEST_DIR")).join("../../../lib/transport/src/rdma/verbs/sys");

    let mut types = builder().allowlist_type(TYPES).raw_line("use super::*;");
    for name in OPAQUE {
        types = types.raw_line(format!("pub type {name} = ffi::c_void;"));
    }
    for name in PLAIN {
        types = types.raw_line(format!("pub type {name} = ffi::c_uint;"));
    }
    let types = types.manually_drop_union(".*").generate()?.to_string();
    fs::write(folder.join("types.rs"), types)?;

    let functions = builder()
        .allowlist_function(FUNCTIONS)
        .with_codegen_config(CodegenConfig::FUNCTIONS)
        .dynamic_library_name("Library")
        .dynamic_link_require_all(true)
        .wrap_unsafe_ops(true)
        .raw_line("use super::*;")
        .generate()?
        .to_string()
        // libloading 0.9 has its own trait for file names.
        .replace("AsRef<::std::ffi::OsStr>", "::libloading::AsFilename");
    fs::write(folder.join("functions.rs"), functions)?;

    let formatted =
        Command::new("rustfmt").arg("--edition=2024").arg(folder.join("mod.rs")).status()?;
    if formatted.success() { Ok(()) } else { Err("rustfmt failed".into()) }
}
