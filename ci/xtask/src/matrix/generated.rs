//! The text that other files take from the matrix. Each piece replaces what stands between a line
//! with `matrix:begin NAME` and one with `matrix:end`, in whatever comment the file's language has.

use std::fmt::Display;

use anyhow::Result;

use super::schema::Matrix;

pub(super) struct Block {
    pub(super) file: &'static str,
    pub(super) name: &'static str,
    pub(super) text: String,
}

pub(super) fn blocks(matrix: &Matrix) -> Result<Vec<Block>> {
    let (images, release) = (&matrix.images, &matrix.release);
    let (debian, manylinux) = (&images.debian, &images.manylinux[&release.manylinux]);
    let shared =
        format!("ARG MICROMAMBA_IMAGE={}\nARG ROW={}\n", images.micromamba, images.default_row);
    let python = &images.manylinux_python;
    let levels = images.manylinux.keys().cloned().collect::<Vec<_>>().join(",");
    let rows = format!("row: [{}]\n", matrix.row_names().join(", "));
    let hatchling = matrix.pinned("packaging", &["hatchling"])?;
    let targets = list(&release.architectures, |architecture| {
        format!("\"{architecture}-unknown-linux-gnu\"")
    });
    let dist = matrix.pinned("cargo-dist", &["cargo-dist"])?;
    let block = |file, name, text| Block { file, name, text };
    let container = |file| block(file, "container", format!("image: &debian {debian}\n"));
    Ok(vec![
        container(".github/workflows/clients.yml"),
        container(".github/workflows/images.yml"),
        container(".github/workflows/release.yml"),
        container(".github/workflows/test.yml"),
        block(
            "Dockerfile",
            "arguments",
            format!("ARG BASE_IMAGE={debian}\nARG RUNTIME_IMAGE={debian}\n{shared}"),
        ),
        block(
            "manylinux/Dockerfile",
            "arguments",
            format!(
                "ARG BASE_IMAGE={manylinux}\nARG DEBIAN_IMAGE={debian}\n{shared}ARG PYTHON={python}\n"
            ),
        ),
        block(".github/workflows/test.yml", "rows", rows.clone()),
        block(".github/workflows/images.yml", "rows", rows),
        block(".github/workflows/images.yml", "levels", format!("LEVELS: \"{levels}\"\n")),
        // Not exact: the pinned one may have dropped the oldest Python that can build the sdist.
        block("pyproject.toml", "backend", format!("requires = [\"hatchling<={hatchling}\"]\n")),
        block("pyproject.toml", "python", format!("requires-python = \">={}\"\n", release.python)),
        block("pyproject.toml", "compilers", compilers_table(matrix)?),
        block(
            "dist/dist-workspace.toml",
            "dist",
            format!("cargo-dist-version = \"{dist}\"\ntargets = [{targets}]\n"),
        ),
        block(
            "dist/conda/recipe.yaml",
            "requirements",
            format!("- __glibc >={}\n- python >={}\n", matrix.glibc(), release.python),
        ),
        block("docs/images.md", "toolkits", toolkits_table(matrix)),
        block("docs/support.md", "rows", rows_table(matrix)),
        block("docs/support.md", "release", release_table(matrix)),
        block("docs/support.md", "tested", tested_table(matrix)?),
    ])
}

pub(super) fn rows_table(matrix: &Matrix) -> String {
    let rows = matrix.rows.iter().map(|row| match &row.cuda {
        None => [row.name.as_str(), "none", "", "", "any", ""].map(String::from),
        Some(cuda) => [
            row.name.clone(),
            cuda.driver.to_string(),
            cuda.ptx_isa.to_string(),
            list(&cuda.sm, u32::to_string),
            cuda.gcc.to_string(),
            format!("`{}`", cuda.nccl),
        ],
    });
    table(["Row", "Oldest driver", "PTX ISA", "GPUs (sm)", "Newest GCC", "NVIDIA's NCCL"], rows)
}

pub(super) fn release_table(matrix: &Matrix) -> String {
    let release = &matrix.release;
    let cubins = release
        .cubins
        .iter()
        .map(|(toolchain, sm)| format!("sm {} by {toolchain}", list(sm, u32::to_string)));
    let rows = [
        ("CPUs", release.architectures.join(", ")),
        ("glibc", format!("{} and later (`manylinux_{}`)", matrix.glibc(), release.manylinux)),
        ("Python", format!("{} and later", release.python)),
        ("Built with", format!("Rust {}", matrix.rust)),
        ("GPU machine code", cubins.collect::<Vec<_>>().join("; ")),
        ("Other GPUs and older drivers", format!("the PTX of row {}", release.baseline)),
        ("On a real GPU", release.gpu_test.clone().unwrap_or("untested".into())),
    ];
    table(["Release", ""], rows.into_iter().map(|(key, value)| [key.to_owned(), value]))
}

fn toolkits_table(matrix: &Matrix) -> String {
    let rows = matrix.cuda_rows().map(|(name, cuda)| {
        let has = |package| matrix.pinned(&cuda.compiler, &[package]).is_ok();
        let (headers, clang) = (has("nvidia-cuda-runtime"), has("clang"));
        let runtime = if cuda.toolkit.is_some() { "shared and static" } else { "shared" };
        [
            name,
            if cuda.toolkit.is_some() { "yes" } else { "no" },
            if headers { "yes" } else { "no" },
            if clang { "no" } else { runtime },
            if clang { "clang" } else { "NVRTC" },
            cuda.host_compiler.as_deref().unwrap_or("the system's"),
        ]
        .map(String::from)
    });
    table(["Row", "`nvcc`", "Headers", "`libcudart`", "Other kernel compiler", "`host-gcc`"], rows)
}

fn tested_table(matrix: &Matrix) -> Result<String> {
    let mut rows = Vec::new();
    for row in &matrix.rows {
        let Some(cuda) = &row.cuda else {
            rows.push(
                [row.name.as_str(), "", "", "the system's GCC", "none installed", ""]
                    .map(String::from),
            );
            continue;
        };
        let has_headers = matrix.pinned(&cuda.compiler, &["nvidia-cuda-runtime"]).is_ok();
        let gcc = cuda.host_compiler.as_deref().unwrap_or("the system's GCC");
        rows.push([
            row.name.clone(),
            cuda.compiler.clone(),
            format!("{} for sm {}", cuda.assembler, list(&matrix.assembled(cuda)?, u32::to_string)),
            format!("{gcc}, {} CUDA's headers", if has_headers { "with" } else { "without" }),
            format!("a double of {}'s", cuda.version),
            cuda.gpu_test.clone().unwrap_or("untested".into()),
        ]);
    }
    let heading = [
        "Row",
        "Kernels compiled by",
        "Assembled by",
        "C client built by",
        "Driver",
        "Its kernels on a real GPU",
    ];
    Ok(table(heading, rows.into_iter()))
}

fn list<T, Text: Display>(items: &[T], show: impl Fn(&T) -> Text) -> String {
    items.iter().map(|item| show(item).to_string()).collect::<Vec<_>>().join(", ")
}

/// A Markdown table, padded so that it also reads well in a terminal.
fn table<const N: usize>(heading: [&str; N], rows: impl Iterator<Item = [String; N]>) -> String {
    let escaped = rows.map(|row| row.map(|cell| cell.replace('|', "\\|").replace('\n', " ")));
    let mut lines: Vec<_> = [heading.map(String::from)].into_iter().chain(escaped).collect();
    let widths: [usize; N] =
        std::array::from_fn(|i| lines.iter().map(|line| line[i].len().min(40)).fold(3, usize::max));
    lines.insert(1, widths.map(|width| "-".repeat(width)));
    let render = |line: &[String; N]| {
        let cells: String =
            line.iter().zip(widths).map(|(cell, width)| format!(" {cell:width$} |")).collect();
        format!("|{cells}\n")
    };
    lines.iter().map(render).collect()
}

/// The wheels that make a release's machine code, by toolchain.
fn compilers_table(matrix: &Matrix) -> Result<String> {
    let row = |name: &String| {
        let pins = matrix.toolchain(name)?.pins();
        let compilers = pins.filter(|pin| pin.name.contains("nvrtc") || pin.name.contains("nvcc"));
        let wheels: Vec<_> =
            compilers.map(|pin| format!("{}=={}", pin.name, pin.version)).collect();
        Ok(format!("{name:?} = {wheels:?}\n"))
    };
    matrix.release.cubins.keys().map(row).collect()
}
