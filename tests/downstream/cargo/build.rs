fn main() -> Result<(), Box<dyn std::error::Error>> {
    let nccl = allfold_check::Check::new().require(">=2.18, <3").link();

    let builder = bindgen::builder().header(nccl.header.to_string_lossy());
    let bindings = builder.allowlist_item("nccl.*").prepend_enum_name(false).generate()?;
    Ok(bindings.write_to_file(std::env::var("OUT_DIR")? + "/nccl.rs")?)
}
