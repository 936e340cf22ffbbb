//! The notices that other people's licences ask us to ship: each crate's own licence files, word for word.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use xshell::Shell;

use super::crates::{Crate, Id};

const HEADING: &str = "\
allfold's binaries contain the software below. They also contain Rust's standard library, which is
copyright The Rust Project Developers, and is used under the Apache License 2.0 in LICENSE-APACHE.
";
const NAMES: [&str; 6] = ["LICENSE", "LICENCE", "UNLICENSE", "COPYING", "COPYRIGHT", "NOTICE"];

/// `runtimes` are the licence files of what a linker adds, by the name to show.
pub(super) fn text(crates: &BTreeMap<Id, Crate>, runtimes: &[(&str, PathBuf)]) -> Result<String> {
    let shell = Shell::new()?;
    let read = |file: &Path| -> Result<String> {
        Ok(String::from_utf8_lossy(&shell.read_binary_file(file)?).replace("\r\n", "\n"))
    };
    // Many crates share a text, which then stands once.
    let mut users = BTreeMap::<String, Vec<String>>::new();
    for ((name, version), found) in crates.iter().filter(|(_, found)| found.checksum.is_some()) {
        let user = format!("{name} {version} ({})", found.licence);
        let mut files = licence_files(&shell, &found.folder)?;
        // A repository's licence file may be packaged only with the crate at its root.
        for sibling in crates.values().filter(|other| are_siblings(found, other)) {
            if files.is_empty() {
                files = licence_files(&shell, &sibling.folder)?;
            }
        }
        let mut texts: Vec<_> = files.iter().map(|file| read(file)).collect();
        if texts.is_empty() {
            // Only this licence has a text that needs no line from the holder.
            ensure!(
                found.licence.split(" OR ").any(|choice| choice == "Apache-2.0"),
                "{user} has no licence file in its package, so its notice cannot be shipped"
            );
            let authors = found.authors.iter().map(|author| format!("By {author}.\n"));
            let terms = "Used under the Apache License 2.0 in LICENSE-APACHE.".to_owned();
            texts.push(Ok(authors.chain([terms]).collect()));
        }
        for text in texts {
            users.entry(text?.trim().into()).or_default().push(user.clone());
        }
    }
    for (name, file) in runtimes {
        users.entry(read(file)?.trim().into()).or_default().push(name.to_string());
    }
    let rule = "=".repeat(80);
    let section = |(text, users): (&String, &Vec<String>)| {
        format!("\n{rule}\n{}\n{rule}\n\n{text}\n", users.join("\n"))
    };
    let mut sections: Vec<_> = users.iter().map(section).collect();
    sections.sort();
    Ok(HEADING.to_owned() + &sections.concat())
}

fn are_siblings(a: &Crate, b: &Crate) -> bool {
    a.repository.is_some() && a.repository == b.repository && a.licence == b.licence
}

/// Those at the top of a package, or in a folder there such as `LICENSES`.
fn licence_files(shell: &Shell, package: &Path) -> Result<Vec<PathBuf>> {
    let mut files = Vec::new();
    for path in shell.read_dir(package)? {
        let name = path.file_name().unwrap_or_default().to_string_lossy().to_uppercase();
        if NAMES.iter().any(|start| name.starts_with(start)) {
            files.extend(if path.is_dir() { shell.read_dir(path)? } else { vec![path] });
        }
    }
    Ok(files)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A name, a licence, and files with their texts. A name such as `a-b` is of repository `a`.
    type Package<'a> = (&'a str, &'a str, &'a [(&'a str, &'a str)]);

    fn notices(crates: &[Package]) -> Result<String> {
        let (shell, scratch) = (Shell::new()?, tempfile::tempdir()?);
        let mut linked = BTreeMap::new();
        for &(name, licence, files) in crates {
            let folder = shell.create_dir(scratch.path().join(name))?;
            files.iter().try_for_each(|(file, text)| shell.write_file(folder.join(file), text))?;
            let found = Crate {
                licence: licence.into(),
                authors: vec![format!("the authors of {name}")],
                repository: name.split_once('-').map(|(repository, _)| repository.into()),
                folder,
                checksum: Some(String::new()),
                is_root: false,
                dependencies: Default::default(),
            };
            linked.insert((name.into(), "1.0.0".into()), found);
        }
        text(&linked, &[])
    }

    #[test]
    fn every_file_is_quoted_and_a_shared_text_once() {
        let text = notices(&[
            ("a", "MIT", &[("LICENSE-MIT", "shared\r\nterms"), ("NOTICE.txt", "a's notice")]),
            ("b", "MIT", &[("licenses/MIT.txt", "shared\nterms\n"), ("README", "no licence")]),
            ("c", "MIT OR Apache-2.0", &[]),
        ])
        .unwrap();
        assert_eq!(text.matches("shared\nterms").count(), 1);
        for part in ["a 1.0.0 (MIT)\nb 1.0.0 (MIT)", "a's notice", "By the authors of c."] {
            assert!(text.contains(part), "{part} is not in {text}");
        }
        assert!(!text.contains("no licence"));
    }

    #[test]
    fn a_crate_shares_the_file_of_one_with_the_same_repository_and_licence() {
        let root: Package = ("a-root", "MIT", &[("LICENSE", "the terms")]);
        let text = notices(&[root, ("a-part", "MIT", &[])]).unwrap();
        assert!(text.contains("a-part 1.0.0 (MIT)\na-root 1.0.0 (MIT)"), "{text}");
        assert!(notices(&[root, ("a-part", "ISC", &[])]).is_err());
        assert!(notices(&[root, ("b-part", "MIT", &[])]).is_err());
        assert!(notices(&[("a", "MIT", root.2), ("b", "MIT", &[])]).is_err());
    }

    #[test]
    fn a_notice_that_cannot_be_found_stops_the_build() {
        for licence in ["MIT", "MIT AND Apache-2.0"] {
            let error = notices(&[("a", licence, &[])]).unwrap_err().to_string();
            assert!(error.contains("has no licence file"), "{error}");
        }
    }
}
