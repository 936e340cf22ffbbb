//! Finds the files that disagree with the matrix.
//!
//! A build file can disagree in two ways: what it took from the matrix is stale, or it pins
//! something by hand. The first can be mended. The second is refused even while it happens to agree,
//! because that is how two images come to differ.

use std::ops::Range;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};

use super::FILE;
use super::generated::{Block, blocks};
use super::schema::Dotted;
use crate::checkout::Checkout;
use crate::kernels;

const MEND: &str = "run `cargo xtask matrix --write`";

pub(crate) fn check(checkout: &Checkout) -> Result<()> {
    let mut problems = Vec::new();
    let blocks = blocks(&checkout.matrix)?;
    for block in &blocks {
        let text = checkout.read(block.file)?;
        if with_block(&text, block)? != text {
            problems.push(format!("{}: the part `{}` is stale: {MEND}", block.file, block.name));
        }
    }
    for file in build_files(checkout)? {
        let mut text = checkout.read(&file)?;
        for block in blocks.iter().filter(|block| file == Path::new(block.file)) {
            let (span, _) = find_block(&text, block)?;
            text.replace_range(span.clone(), &"\n".repeat(text[span].lines().count()));
        }
        for (number, pin) in pins_by_hand(&text) {
            problems.push(format!(
                "{}:{number}: `{pin}` is pinned by hand: take it from {FILE}",
                file.display()
            ));
        }
    }
    problems.extend(kernels::check_baseline(checkout).err().map(|error| format!("{error:#}")));
    problems.extend(source_problems(checkout)?);
    ensure!(problems.is_empty(), "these disagree with {FILE}:\n  {}", problems.join("\n  "));
    Ok(())
}

pub(super) fn mend(checkout: &Checkout) -> Result<()> {
    for block in blocks(&checkout.matrix)? {
        let old = checkout.read(block.file)?;
        let new = with_block(&old, &block)?;
        if new != old {
            checkout.shell()?.write_file(block.file, new)?;
            println!("wrote {}", block.file);
        }
    }
    if kernels::check_baseline(checkout).is_err() {
        kernels::write_baseline(checkout)?;
    }
    Ok(())
}

/// The lines between a block's markers, and the indentation of the first marker.
fn find_block<'a>(text: &'a str, block: &Block) -> Result<(Range<usize>, &'a str)> {
    let begin = format!("matrix:begin {}", block.name);
    let line_start = |at: usize| text[..at].rfind('\n').map_or(0, |newline| newline + 1);
    let find = || {
        let marker = text.find(&begin)?;
        let start = marker + text[marker..].find('\n')? + 1;
        let end = line_start(start + text[start..].find("matrix:end")?);
        let line = &text[line_start(marker)..];
        let indentation = &line[..line.len() - line.trim_start().len()];
        // A lost end marker must not swallow the file up to the next block's.
        (!text[start..end].contains("matrix:begin")).then_some((start..end, indentation))
    };
    find().with_context(|| format!("{} has lost its `{begin}` or `matrix:end` line", block.file))
}

fn with_block(text: &str, block: &Block) -> Result<String> {
    let (span, indentation) = find_block(text, block)?;
    let lines: String = block.text.lines().map(|line| format!("{indentation}{line}\n")).collect();
    Ok([&text[..span.start], &lines, &text[span.end..]].concat())
}

/// Every file that decides what an image or a workflow installs.
fn build_files(checkout: &Checkout) -> Result<Vec<PathBuf>> {
    let mut files = vec![PathBuf::from("Dockerfile")];
    for folder in
        ["docker", "manylinux", ".devcontainer", ".github/workflows", ".github/actions/setup"]
    {
        files.extend(checkout.files_in(folder)?);
    }
    Ok(files)
}

/// Words that hold a version, and base images that are not an argument or a stage, by line number.
fn pins_by_hand(text: &str) -> Vec<(usize, &str)> {
    let mut stages = vec!["scratch"];
    let mut found = Vec::new();
    for (index, line) in text.lines().enumerate() {
        let words: Vec<_> =
            line.split_whitespace().take_while(|word| !word.starts_with('#')).collect();
        let pin = match words[..] {
            ["//", ..] | ["uses:", ..] | ["-", "uses:", ..] => None,
            ["FROM", ref rest @ ..] => {
                let image = rest.iter().copied().find(|word| !word.starts_with("--"));
                let foreign =
                    image.filter(|image| !image.starts_with('$') && !stages.contains(image));
                stages.extend(rest.last());
                foreign
            }
            _ => words.iter().copied().find(|word| holds_version(word)),
        };
        found.extend(pin.map(|pin| (index + 1, pin)));
    }
    found
}

fn holds_version(word: &str) -> bool {
    let word = word.replace("x86_64", "");
    let mut numbers = word.split(|c: char| !c.is_ascii_digit() && c != '.' && c != '_');
    numbers.any(|number| {
        let parts: Vec<_> = number.split(['.', '_']).collect();
        !number.starts_with("127.0.0.")
            && parts.windows(2).any(|pair| !pair[0].is_empty() && !pair[1].is_empty())
    })
}

/// The few places where source code must spell a version out.
fn source_problems(checkout: &Checkout) -> Result<Vec<String>> {
    let matrix = &checkout.matrix;
    let mut problems = Vec::new();
    if checkout.rust_version.parse::<Dotted>()?.number > matrix.rust {
        problems.push(format!(
            "Cargo.toml: it needs Rust {}, but releases use {}",
            checkout.rust_version, matrix.rust
        ));
    }
    let (major, minor) = matrix.release.python.release();
    let python = ("lib/python/Cargo.toml", format!("\"abi3-py{major}{minor}\""));
    let (major, minor) = matrix.baseline()?.version.release();
    let driver =
        ("lib/cuda/src/driver.rs", format!("OLDEST_DRIVER: i32 = {};", major * 1000 + minor * 10));
    for (file, expected) in [python, driver] {
        if !checkout.read(file)?.contains(&expected) {
            problems.push(format!("{file}: it should say `{expected}`"));
        }
    }
    Ok(problems)
}
