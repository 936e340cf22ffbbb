//! Finds the strings in which a library states its own version.
//!
//! | Library | String |
//! |---|---|
//! | NVIDIA's NCCL 2 | `NCCL version 2.18.1+cuda12.1`; newer ones also `… compiled with CUDA 12.9` |
//! | NCCL 1 | `NCCL version %d.%d.%d compiled with CUDA %d.%d`, which gives no numbers |
//! | allfold | `allfold 0.1.0 implements NCCL 2.27.7` |

use memchr::memmem;

use crate::Version;
use crate::cuda::Cuda;

/// Enough to tell one version from several, and a bound on what a hostile file can make us keep.
const MAX_VERSIONS: usize = 4;

/// What the strings of a library say.
#[derive(Default)]
pub(crate) struct Banners {
    /// Each different NCCL version that is stated.
    pub(super) nccl: Vec<Version>,
    pub(super) allfold: Option<Version>,
    pub(super) cuda: Option<Cuda>,
    pub(super) has_nccl_1_format: bool,
}

impl Banners {
    pub(super) fn search(&mut self, data: &[u8]) {
        for text in strings_after(data, "NCCL version ") {
            self.has_nccl_1_format |= text.starts_with("%d.%d.%d compiled with CUDA");
            if let Some((version, rest)) = Version::leading(text) {
                // Prose such as "NCCL version 2.7.0 or later" is not a banner.
                let cuda = rest
                    .split_once("+cuda")
                    .map(|(_, cuda)| cuda)
                    .or(rest.strip_prefix(" compiled with CUDA "));
                if cuda.is_some() || !rest.contains(' ') {
                    self.note(version);
                    self.cuda = self.cuda.or(cuda.and_then(Cuda::leading));
                }
            }
        }
        for text in strings_after(data, "allfold ") {
            if let Some((allfold, nccl)) = marker(text) {
                self.allfold = Some(allfold);
                self.note(nccl);
            }
        }
    }

    fn note(&mut self, version: Version) {
        if !self.nccl.contains(&version) && self.nccl.len() < MAX_VERSIONS {
            self.nccl.push(version);
        }
    }
}

fn marker(text: &str) -> Option<(Version, Version)> {
    let (allfold, rest) = Version::leading(text)?;
    let after_prerelease = rest.trim_start_matches(|c| c != ' ');
    let (nccl, _) = Version::leading(after_prerelease.strip_prefix(" implements NCCL ")?)?;
    Some((allfold, nccl))
}

/// The start of the printable text after each `needle`.
fn strings_after<'a>(data: &'a [u8], needle: &'static str) -> impl Iterator<Item = &'a str> {
    memmem::find_iter(data, needle).map(move |at| {
        let rest = &data[at + needle.len()..];
        let length = rest.iter().take(96).take_while(|byte| matches!(byte, b' '..=b'~')).count();
        str::from_utf8(&rest[..length]).unwrap_or_default()
    })
}
