//! What a release's binaries promise, checked before they are packed: they load with nothing but an
//! old glibc, and the library exports exactly the listed symbols.

use std::collections::BTreeSet;

use anyhow::{Context, Result, ensure};

use crate::checkout::Checkout;
use crate::elf::Linkage;
use crate::stage::{Build, SONAME};

const SYMBOLS: &str = "lib/nccl/symbols.txt";
const GLIBC_LIBRARIES: &[&str] =
    &["libc.so.6", "libdl.so.2", "libm.so.6", "libpthread.so.0", "librt.so.1", "libutil.so.1"];

pub(super) fn check(checkout: &Checkout, build: &Build) -> Result<()> {
    for file in [build.command(), build.library(), build.extension()] {
        check_needs(&Linkage::of(&file)?, &checkout.matrix.glibc())
            .with_context(|| file.display().to_string())?;
    }
    check_offers(&Linkage::of(&build.library())?, &checkout.read(SYMBOLS)?)
}

fn check_needs(linkage: &Linkage, glibc: &str) -> Result<()> {
    for library in &linkage.needed {
        let is_glibc =
            GLIBC_LIBRARIES.contains(&library.as_str()) || library.starts_with("ld-linux-");
        ensure!(is_glibc, "it needs {library} to load, which is no part of glibc");
    }
    let numbers =
        |version: &str| version.split('.').map(str::parse).collect::<Result<Vec<u32>, _>>().ok();
    for version in &linkage.needed_versions {
        let needed = version.strip_prefix("GLIBC_").and_then(numbers);
        ensure!(
            needed.is_some() && needed <= numbers(glibc),
            "it needs {version}, but must run on glibc {glibc}"
        );
    }
    Ok(())
}

fn check_offers(library: &Linkage, list: &str) -> Result<()> {
    ensure!(
        library.soname.as_deref() == Some(SONAME),
        "the library's SONAME is {:?}, not {SONAME}",
        library.soname
    );
    let names = list.lines().filter_map(|line| line.split_whitespace().next());
    let listed: BTreeSet<_> =
        names.filter(|name| !name.starts_with('#')).map(str::to_owned).collect();
    let removed: Vec<_> = listed.difference(&library.exported).collect();
    ensure!(
        removed.is_empty(),
        "the library no longer exports {removed:?}, which {SYMBOLS} promises"
    );
    let added: Vec<_> = library.exported.difference(&listed).collect();
    ensure!(added.is_empty(), "the library exports {added:?}, which {SYMBOLS} does not list");
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn library(needed: &str, version: &str) -> Linkage {
        Linkage {
            soname: Some(SONAME.into()),
            needed: vec!["libc.so.6".into(), needed.into()],
            exported: ["ncclA".into(), "ncclB".into()].into(),
            needed_versions: ["GLIBC_2.2.5".into(), version.into()].into(),
        }
    }

    fn refusal(result: Result<()>) -> String {
        result.unwrap_err().to_string()
    }

    #[test]
    fn only_an_old_glibc_may_be_needed() {
        check_needs(&library("libdl.so.2", "GLIBC_2.17"), "2.17").unwrap();
        check_needs(&library("libdl.so.2", "GLIBC_2.9"), "2.17").unwrap();
        assert!(
            refusal(check_needs(&library("libdl.so.2", "GLIBC_2.18"), "2.17"))
                .contains("GLIBC_2.18")
        );
        assert!(
            refusal(check_needs(&library("libdl.so.2", "GLIBC_PRIVATE"), "2.17"))
                .contains("GLIBC_PRIVATE")
        );
        assert!(
            refusal(check_needs(&library("libcuda.so.1", "GLIBC_2.17"), "2.17"))
                .contains("libcuda.so.1")
        );
    }

    #[test]
    fn exports_must_equal_the_list() {
        let library = library("libm.so.6", "GLIBC_2.17");
        check_offers(&library, "# comment\nncclA\n\nncclB\n").unwrap();
        assert!(
            refusal(check_offers(&library, "ncclA\nncclB\nncclC"))
                .contains("no longer exports [\"ncclC\"]")
        );
        assert!(refusal(check_offers(&library, "ncclA")).contains("exports [\"ncclB\"]"));
    }

    #[test]
    fn linkage_is_read_from_a_real_program() {
        let linkage = Linkage::of(&std::env::current_exe().unwrap()).unwrap();
        assert!(linkage.needed.contains(&"libc.so.6".into()));
        assert!(linkage.needed_versions.iter().any(|version| version.starts_with("GLIBC_2.")));
        assert!(check_needs(&linkage, "2.2").is_err());
    }
}
