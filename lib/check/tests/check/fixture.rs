//! Stand-ins for NCCL: headers, and libraries with a real one's symbols and version string.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

/// A temporary folder to install stand-ins in.
pub(crate) struct Tree(tempfile::TempDir);

fn code([major, minor, patch]: [u32; 3]) -> u32 {
    major * if minor <= 8 { 1000 } else { 10_000 } + minor * 100 + patch
}

/// The text of an `nccl.h`.
pub(crate) fn header(version: [u32; 3]) -> String {
    let ([major, minor, patch], code) = (version, code(version));
    format!(
        "/* A header for tests. */\n#ifndef NCCL_H_\n#define NCCL_H_\n#include <cuda_runtime.h>\n\
         #define NCCL_MAJOR {major}\n#define NCCL_MINOR {minor}\n#define NCCL_PATCH {patch}\n\
         #define NCCL_VERSION_CODE {code}\n\
         #ifdef __cplusplus\nextern \"C\" {{\n#endif\n\
         typedef enum {{ ncclSuccess = 0 }} ncclResult_t;\n\
         ncclResult_t ncclGetVersion(int *version);\n\
         ncclResult_t ncclAllReduce(const void *in, void *out,\n    size_t count);\n\
         ncclResult_t pncclAllReduce(const void *in, void *out, size_t count);\n\
         #ifdef __cplusplus\n}}\n#endif\n#endif\n"
    )
}

/// The source of a library with this version string and code.
pub(crate) fn source(banner: &str, code: u32) -> String {
    format!(
        "const char *banner(void) {{ return \"{banner}\"; }}\n\
         int ncclGetVersion(int *version) {{ *version = {code}; return 0; }}\n\
         int ncclAllReduce(void) {{ return 0; }}\n"
    )
}

/// The source of a library like NVIDIA's.
pub(crate) fn nvidia(version: [u32; 3], cuda: &str) -> String {
    let [major, minor, patch] = version;
    source(&format!("NCCL version {major}.{minor}.{patch}+cuda{cuda}"), code(version))
}

impl Tree {
    pub(crate) fn new() -> Self {
        Self(tempfile::Builder::new().prefix("nccl test").tempdir().unwrap())
    }

    /// The path of `name`, whose folder then exists.
    pub(crate) fn path(&self, name: &str) -> PathBuf {
        let path = self.0.path().join(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        path
    }

    pub(crate) fn write(&self, name: &str, contents: impl AsRef<[u8]>) -> PathBuf {
        let path = self.path(name);
        fs::write(&path, contents).unwrap();
        path
    }

    /// Compiles a shared library. A later `-soname` among the flags overrides NCCL's.
    pub(crate) fn shared(&self, name: &str, source: &str, flags: &[&str]) -> PathBuf {
        let path = self.path(name);
        let mut cc = Command::new("cc");
        cc.args(["-shared", "-fPIC", "-Wl,-soname,libnccl.so.2,--no-as-needed", "-o"]).arg(&path);
        succeed(cc.arg(self.write("source.c", source)).args(flags));
        path
    }

    /// A prefix laid out as NVIDIA's wheels are.
    pub(crate) fn install(&self, name: &str, version: [u32; 3]) -> PathBuf {
        self.write(&format!("{name}/include/nccl.h"), header(version));
        self.shared(&format!("{name}/lib/libnccl.so.2"), &nvidia(version, "12.1"), &[]);
        self.path(name)
    }
}

pub(crate) fn succeed(command: &mut Command) {
    let output = command.output().unwrap();
    assert!(output.status.success(), "{command:?}: {}", String::from_utf8_lossy(&output.stderr));
}

pub(crate) fn text(path: &Path) -> &str {
    path.to_str().unwrap()
}
