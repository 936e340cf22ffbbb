//! Libraries of every kind and layout, whole and broken.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::process::Command;

use allfold_check::Check;
use allfold_check::Verdict::{Agree, Disagree, Unknown};

use crate::expect;
use crate::fixture::{Tree, header, nvidia, source, succeed, text};

/// Compiles each source into a member of a static library.
pub(crate) fn archive(tree: &Tree, name: &str, sources: &[&str]) -> PathBuf {
    let path = tree.path(name);
    let _ = fs::remove_file(&path);
    for (index, source) in sources.iter().enumerate() {
        let object = tree.path(&format!("{index}.o"));
        succeed(
            Command::new("cc")
                .args(["-c", "-fPIC", "-o"])
                .arg(&object)
                .arg(tree.write("source.c", source)),
        );
        succeed(Command::new("ar").arg("rcs").arg(&path).arg(&object));
    }
    path
}

/// Relabels an ELF file as built for POWER, on which these tests do not run.
pub(crate) fn make_foreign(path: &Path) {
    let mut bytes = fs::read(path).unwrap();
    bytes[18..20].copy_from_slice(&21_u16.to_le_bytes());
    fs::write(path, bytes).unwrap();
}

#[test]
fn a_mismatch_names_both_paths_both_versions_and_the_mend() {
    let tree = Tree::new();
    let header = tree.write("a/nccl.h", header([2, 18, 3]));
    let library = tree.install("b", [2, 18, 1]).join("lib/libnccl.so.2");
    let report =
        expect(Check::new().header(&header).library(&library), Disagree, &["mend: ", "NCCL_ROOT"]);
    let (header, library) = (header.display(), library.display());
    let message = format!("header {header} is NCCL 2.18.3, but library {library} is NCCL 2.18.1");
    assert_eq!(report.problems[0].message, message);
}

#[test]
fn contents_outweigh_the_name() {
    let tree = Tree::new();
    tree.shared("p/lib/libnccl.so.2.27.7", &nvidia([2, 18, 1], "12.1"), &[]);
    symlink("libnccl.so.2.27.7", tree.path("p/lib/libnccl.so")).unwrap();
    tree.write("p/include/nccl.h", header([2, 27, 7]));
    expect(Check::new().prefix(tree.path("p")), Disagree, &["is NCCL 2.18.1"]);
    tree.write("p/include/nccl.h", header([2, 18, 1]));
    expect(Check::new().prefix(tree.path("p")), Agree, &["despite its name"]);
    tree.shared(
        "p/lib/libnccl.so.2.27.7",
        &source("needs NCCL version 2.18.1 or later", 21801),
        &[],
    );
    expect(Check::new().prefix(tree.path("p")), Unknown, &["does not state its version"]);
}

#[test]
fn every_layout_is_found() {
    let tree = Tree::new();
    let library = fs::read(tree.shared("built.so", &nvidia([2, 18, 1], "12.1"), &[])).unwrap();
    for (index, (include, lib)) in [
        ("include", "lib64"),
        ("include/x86_64-linux-gnu", "lib/x86_64-linux-gnu"),
        ("targets/sbsa-linux/include", "targets/sbsa-linux/lib"),
        ("build/include", "build/lib"),
    ]
    .into_iter()
    .enumerate()
    {
        let header = tree.write(&format!("{index}/{include}/nccl.h"), header([2, 18, 1]));
        let path = tree.write(&format!("{index}/{lib}/libnccl.so.2.18.1"), &library);
        expect(
            Check::new().prefix(tree.path(&index.to_string())),
            Agree,
            &[text(&header), text(&path)],
        );
    }
}

#[test]
fn what_cannot_be_read_says_why() {
    let tree = Tree::new();
    let prefix = tree.install("p", [2, 18, 1]);
    let whole = fs::read(prefix.join("lib/libnccl.so.2")).unwrap();
    symlink("gone.so", tree.path("dangling.so")).unwrap();
    symlink("circle.so", tree.path("circle.so")).unwrap();
    succeed(Command::new("mkfifo").arg(tree.path("pipe.so")));
    let two = format!(
        "{}const char other[] = \"NCCL version 2.19.3+cuda12.1\";",
        nvidia([2, 18, 1], "12.1")
    );
    for (path, why) in [
        (tree.path("missing.so"), "does not exist"),
        (tree.path("dangling.so"), "dangling link to gone.so"),
        (tree.path("circle.so"), "cannot be opened"),
        (tree.path("pipe.so"), "not a regular file"),
        (prefix.clone(), "is a folder"),
        (tree.write("empty.so", ""), "is empty"),
        (tree.write("text.so", "NCCL version 2.18.1+cuda12.1"), "not an ELF file"),
        (tree.write("cut.so", &whole[..whole.len() - 1]), "truncated"),
        (tree.write("script.so", "INPUT(script.so)"), "in a circle"),
        (tree.shared("other.so", "int deflate;", &[]), "is not NCCL"),
        (tree.shared("two.so", &two, &[]), "says that it is both"),
    ] {
        expect(Check::new().prefix(&prefix).library(&path), Unknown, &[text(&path), why]);
    }
    expect(Check::new().prefix(tree.path("nowhere")), Unknown, &["does not exist"]);
    expect(Check::new().prefix(prefix.join("lib")), Unknown, &["there is no nccl.h"]);
}

#[test]
fn the_linkers_and_the_loaders_names_and_the_archive_must_be_one_version() {
    let tree = Tree::new();
    let prefix = tree.install("p", [2, 18, 1]);
    let check = Check::new().prefix(&prefix);
    // No name leads to an older release that was left behind.
    tree.shared("p/lib/libnccl.so.2.9.9", &nvidia([2, 9, 9], "11.0"), &[]);
    expect(check.clone(), Agree, &[]);

    let archive = archive(&tree, "p/lib/libnccl_static.a", &[&nvidia([2, 9, 9], "11.0")]);
    expect(check.clone(), Disagree, &["libnccl_static.a beside it is NCCL 2.9.9"]);
    fs::remove_file(archive).unwrap();

    let link = tree.path("p/lib/libnccl.so");
    symlink("libnccl.so.2.9.9", &link).unwrap();
    tree.write("p/include/nccl.h", header([2, 9, 9]));
    expect(check.clone(), Disagree, &["libnccl.so.2 beside it is NCCL 2.18.1"]);
    expect(check.clone().library(&link), Disagree, &["libnccl.so.2 beside it"]);

    fs::remove_file(prefix.join("lib/libnccl.so.2.9.9")).unwrap();
    expect(check, Unknown, &["dangling"]);
}

#[test]
fn stand_ins_for_a_link_are_followed() {
    let tree = Tree::new();
    let check = Check::new().prefix(tree.install("p", [2, 18, 1])).probe(true);
    tree.write("p/lib/libnccl.so", "/* GNU ld script */\nINPUT( libnccl.so.2 )\n");
    expect(check.clone(), Agree, &["libnccl.so: NCCL 2.18.1"]);
    let filter = ["-Wl,-F,$ORIGIN/libnccl.so.2"];
    tree.shared(
        "p/lib/libnccl.so",
        "void ncclGetVersion(void) {} void ncclAllReduce(void) {}",
        &filter,
    );
    expect(check.clone(), Agree, &["libnccl.so: NCCL 2.18.1"]);
    tree.shared("p/lib/libnccl.so", "void ncclGetVersion(void) {}", &filter);
    expect(check.clone(), Disagree, &["does not export: ncclAllReduce"]);
    let forwarder = r#"__attribute__((section(".allfold.forward"))) const char to[] = "libnccl.so.2";
                       void ncclGetVersion(void) {} void ncclAllReduce(void) {}"#;
    tree.shared("p/lib/libnccl.so", forwarder, &[]);
    expect(check, Agree, &["libnccl.so: NCCL 2.18.1"]);
}

#[test]
fn a_static_library_is_read_across_its_members() {
    let tree = Tree::new();
    tree.write("p/include/nccl.h", header([2, 18, 1]) + "int ncclSend(void);");
    let path = archive(
        &tree,
        "p/lib/libnccl_static.a",
        &[&nvidia([2, 18, 1], "12.1"), "void ncclSend(void) {}"],
    );
    let check = Check::new().prefix(tree.path("p"));
    expect(check.clone(), Agree, &["NCCL 2.18.1 for CUDA 12.1, static"]);

    let whole = fs::read(&path).unwrap();
    let second_member = whole.windows(4).position(|name| name == b"1.o/").unwrap();
    for length in [second_member, whole.len() - 10] {
        fs::write(&path, &whole[..length]).unwrap();
        expect(check.clone(), Unknown, &["truncated"]);
    }
}

#[test]
fn nccl_1_is_known_by_its_contents() {
    let tree = Tree::new();
    let cudart = tree.shared("libcudart.so", "", &["-Wl,-soname,libcudart.so.8.0"]);
    let source = "const char format[] = \"NCCL version %d.%d.%d compiled with CUDA %d.%d\"; void ncclAllReduce(void) {}";
    tree.shared("p/lib/libnccl.so.2", source, &[text(&cudart)]);
    tree.write("p/include/nccl.h", "int ncclAllReduce(const void *in, void *out, int count);");
    let check = Check::new().prefix(tree.path("p"));
    expect(check.clone().cuda("8.0"), Agree, &["NCCL 1.x for CUDA 8.0"]);
    expect(check.clone().require(">=2"), Disagree, &["is NCCL 1.x, but >=2 is required"]);
    expect(
        check.clone().library(tree.install("q", [2, 18, 1]).join("lib/libnccl.so.2")),
        Disagree,
        &["another ABI"],
    );
    tree.write("p/include/nccl.h", header([2, 18, 1]));
    expect(check, Disagree, &["is NCCL 1.x, which is another ABI"]);
}

#[test]
fn a_library_for_another_cuda_fails_and_is_told_what_fits() {
    let tree = Tree::new();
    tree.write("p/include/nccl.h", header([2, 1, 4]));
    let check = Check::new().prefix(tree.path("p"));
    let built_for = |cuda| tree.shared("p/lib/libnccl.so", &nvidia([2, 1, 4], cuda), &[]);
    built_for("9.0");
    let fits = &allfold_check::matrix::rows()[0].nccl;
    expect(
        check.clone().cuda("8.0"),
        Disagree,
        &["built for CUDA 9.0, not 8.0", fits, "or allfold"],
    );
    expect(check.clone().cuda("9.2"), Disagree, &[]);
    expect(check.clone().cuda("9"), Agree, &[]);
    built_for("12.9");
    expect(check.clone().cuda("12.1"), Agree, &[]);
    expect(check.clone().cuda("twelve"), Unknown, &["not a CUDA version"]);
    built_for("");
    expect(check.cuda("12.1"), Unknown, &["does not say which CUDA"]);
}

#[test]
fn allfold_serves_every_cuda_and_must_match_its_own_header() {
    let tree = Tree::new();
    let check = Check::new().prefix(tree.install("p", [2, 27, 7]));
    tree.write(
        "p/include/allfold.h",
        "#define ALLFOLD_MAJOR 0\n#define ALLFOLD_MINOR 1\n#define ALLFOLD_PATCH 0\n",
    );
    expect(check.clone(), Disagree, &["belongs to allfold 0.1.0", "not allfold"]);
    let install = |version: &str| {
        tree.shared(
            "p/lib/libnccl.so.2",
            &source(&format!("allfold {version} implements NCCL 2.27.7"), 22707),
            &[],
        )
    };
    install("0.2.0");
    expect(check.clone(), Disagree, &["belongs to allfold 0.1.0", "is allfold 0.2.0"]);
    install("0.1.0");
    for cuda in ["8.0", "10.1", "13.0"] {
        expect(check.clone().cuda(cuda), Agree, &["NCCL 2.27.7 (allfold 0.1.0)"]);
    }
    expect(check.clone().cuda("7.5"), Disagree, &["needs CUDA 8.0 or later"]);

    let ours = header([2, 27, 7]) + &fs::read_to_string(tree.path("p/include/allfold.h")).unwrap();
    tree.write("p/include/nccl.h", ours);
    tree.write(
        "p/include/allfold.h",
        "#define ALLFOLD_MAJOR 0\n#define ALLFOLD_MINOR 3\n#define ALLFOLD_PATCH 0\n",
    );
    expect(check, Disagree, &["nccl.h is allfold 0.1.0", "allfold.h is allfold 0.3.0"]);
}

#[test]
fn a_library_for_another_cpu_is_read_but_not_run_or_preferred() {
    let tree = Tree::new();
    let check = Check::new().prefix(tree.install("p", [2, 18, 1]));
    make_foreign(&tree.path("p/lib/libnccl.so.2"));
    expect(check.clone(), Agree, &["only a cross build"]);
    expect(check.clone().cpu("ppc64le"), Agree, &[]);
    expect(
        check.clone().cpu("aarch64-unknown-linux-gnu"),
        Disagree,
        &["is for powerpc64, but the build is for aarch64"],
    );
    expect(check.clone().probe(true), Unknown, &["cannot be run on this machine"]);
    tree.shared("p/lib64/libnccl.so.2", &nvidia([2, 19, 3], "12.1"), &[]);
    expect(check.clone(), Disagree, &["lib64/libnccl.so.2 is NCCL 2.19.3"]);
    expect(check.cpu("ppc64le"), Agree, &[]);
}
