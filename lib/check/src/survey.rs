//! Reads every copy that the search found and picks the header and library that a build would take.
//!
//! The two are picked apart, as build scripts do: that is how they come to disagree. A copy that
//! cannot be read still wins, and so fails the check, since the build would take it too.

use std::collections::HashSet;
use std::path::{Path, PathBuf};

use crate::file::{self, Unreadable};
use crate::search::Place;
use crate::{Candidate, FileKind, Header, Library};

/// A file, what led to it, and what is in it.
pub(crate) struct Found<T> {
    pub(crate) path: PathBuf,
    pub(crate) source: String,
    pub(crate) contents: Result<T, Unreadable>,
}

pub(crate) struct Survey {
    /// The first wins.
    pub(crate) headers: Vec<Found<Header>>,
    pub(crate) libraries: Vec<Found<Library>>,
    cpu: String,
}

impl Survey {
    pub(crate) fn new(places: &[Place], cpu: &str) -> Self {
        Self {
            headers: read_each(places, |place| &place.headers, Header::read),
            libraries: read_each(places, |place| &place.libraries, Library::read),
            cpu: cpu.to_owned(),
        }
    }

    /// The winning library. Like the linker, this passes over those for another CPU. When a source
    /// has nothing else, it is taken to be meant for a cross build.
    pub(crate) fn library(&self) -> Option<&Found<Library>> {
        let first = self.libraries.first()?;
        let is_foreign =
            |found: &&Found<Library>| found.contents.as_ref().is_ok_and(|it| it.cpu != self.cpu);
        let mut from_first_source =
            self.libraries.iter().take_while(|found| found.source == first.source);
        from_first_source.find(|found| !is_foreign(found)).or(Some(first))
    }

    pub(crate) fn candidates(&self) -> Vec<Candidate> {
        let headers = self.headers.iter().enumerate().map(|(index, found)| {
            let header = found.contents.as_ref().ok();
            Candidate {
                version: header.map(|header| header.version),
                allfold: header.and_then(|header| header.allfold),
                ..found.candidate(FileKind::Header, index == 0)
            }
        });
        let winner = self.library().map(|found| &found.path);
        let libraries = self.libraries.iter().map(|found| {
            let library = found.contents.as_ref().ok();
            Candidate {
                version: library.and_then(|library| library.version),
                allfold: library.and_then(|library| library.allfold),
                ..found.candidate(FileKind::Library, winner == Some(&found.path))
            }
        });
        headers.chain(libraries).collect()
    }
}

impl<T> Found<T> {
    fn candidate(&self, kind: FileKind, wins: bool) -> Candidate {
        let error = self.contents.as_ref().err().cloned();
        Candidate {
            kind,
            path: self.path.clone(),
            source: self.source.clone(),
            version: None,
            allfold: None,
            error,
            wins,
        }
    }
}

/// Reads each file once, however many links and sources lead to it.
fn read_each<T>(
    places: &[Place],
    paths: fn(&Place) -> &Vec<PathBuf>,
    read: fn(&Path) -> Result<T, Unreadable>,
) -> Vec<Found<T>> {
    let mut seen = HashSet::new();
    let all = places.iter().flat_map(|place| paths(place).iter().map(move |path| (place, path)));
    all.filter(|(_, path)| seen.insert(file::identity(path)))
        .map(|(place, path)| Found {
            path: path.clone(),
            source: place.source.clone(),
            contents: read(path),
        })
        .collect()
}
