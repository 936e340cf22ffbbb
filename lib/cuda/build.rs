//! Packs the kernels that the library embeds: the PTX, and the machine code in the folder that
//! `ALLFOLD_KERNEL_IMAGES` names.

use std::path::{Path, PathBuf};
use std::{env, fs, io};

use brotli::enc::BrotliEncoderParams;

const BASELINE: &str = "kernels/baseline.ptx";

fn main() -> io::Result<()> {
    println!("cargo::rerun-if-changed={BASELINE}");
    let (images, out) =
        (machine_code()?, PathBuf::from(env::var_os("OUT_DIR").expect("it is set")));
    // The best packing takes many seconds, and only builds with machine code are shipped.
    let quality = if images.is_empty() { 1 } else { 11 };
    let settings = BrotliEncoderParams { quality, ..Default::default() };
    let pack = |from: &Path, name: &str| {
        let (mut from, mut to) = (fs::File::open(from)?, fs::File::create(out.join(name))?);
        brotli::BrotliCompress(&mut from, &mut to, &settings)
    };
    pack(BASELINE.as_ref(), "baseline.br")?;
    let mut rows = String::new();
    for (sm, path) in images {
        pack(&path, &format!("{sm}.br"))?;
        // The length of a path in this text would reach the symbol names of the static library.
        rows += &format!("({sm}, include_bytes!(\"{sm}.br\")),");
    }
    fs::write(out.join("machine_code.rs"), format!("&[{rows}]"))
}

/// The files, by ascending architecture.
fn machine_code() -> io::Result<Vec<(i32, PathBuf)>> {
    println!("cargo::rerun-if-env-changed=ALLFOLD_KERNEL_IMAGES");
    let Some(folder) = env::var_os("ALLFOLD_KERNEL_IMAGES").filter(|it| !it.is_empty()) else {
        return Ok(Vec::new());
    };
    println!("cargo::rerun-if-changed={}", folder.display());
    let mut images = Vec::new();
    for entry in fs::read_dir(fs::canonicalize(&folder)?)? {
        let path = entry?.path();
        let name = path.file_name().and_then(|name| name.to_str());
        let sm = name.and_then(|it| it.strip_prefix("sm_")?.strip_suffix(".cubin")?.parse().ok());
        images.extend(sm.map(|sm| (sm, path)));
    }
    assert!(!images.is_empty(), "ALLFOLD_KERNEL_IMAGES={} holds no sm_NN.cubin", folder.display());
    images.sort();
    Ok(images)
}
