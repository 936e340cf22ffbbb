//! Embeds the machine code in the folder that `ALLFOLD_KERNEL_IMAGES` names, as releases do.

use std::{env, fs, path::PathBuf};

fn main() -> std::io::Result<()> {
    println!("cargo::rerun-if-env-changed=ALLFOLD_KERNEL_IMAGES");
    let mut images = Vec::new();
    if let Some(folder) = env::var_os("ALLFOLD_KERNEL_IMAGES").filter(|folder| !folder.is_empty()) {
        println!("cargo::rerun-if-changed={}", folder.display());
        for entry in fs::read_dir(fs::canonicalize(&folder)?)? {
            let path = entry?.path();
            let name = path.file_name().and_then(|name| name.to_str());
            let sm = name.and_then(|name| {
                name.strip_prefix("sm_")?.strip_suffix(".cubin")?.parse::<i32>().ok()
            });
            images.extend(sm.map(|sm| (sm, path)));
        }
        assert!(
            !images.is_empty(),
            "ALLFOLD_KERNEL_IMAGES={} holds no sm_NN.cubin",
            folder.display()
        );
    }
    images.sort();
    let out = PathBuf::from(env::var_os("OUT_DIR").expect("cargo sets it"));
    let mut rows = String::new();
    for (sm, path) in images {
        // The length of a path in this text would reach the symbol names of the static library.
        fs::copy(path, out.join(format!("{sm}.cubin")))?;
        rows += &format!("({sm}, include_bytes!(\"{sm}.cubin\")),");
    }
    fs::write(out.join("machine_code.rs"), format!("&[{rows}]"))
}
