//! NCCL's version numbers, and the two formulas that pack them into a version code.

use std::fmt;

/// A version of NCCL or of allfold. It prints as `2.27.7`.
///
/// NCCL 1 has its number in neither its header nor a string of its library, so it prints as `1.x`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Version(Option<(u16, u16, u16)>);

impl Version {
    pub(crate) const ONE_X: Self = Self(None);

    pub(crate) fn new(major: u16, minor: u16, patch: u16) -> Self {
        Self(Some((major, minor, patch)))
    }

    /// Major, minor and patch, or `None` for `1.x`.
    pub fn numbers(self) -> Option<(u16, u16, u16)> {
        self.0
    }

    pub(crate) fn major(self) -> u16 {
        self.0.map_or(1, |(major, ..)| major)
    }

    /// Whether the two can be the same release.
    pub(crate) fn agrees_with(self, other: Self) -> bool {
        self == other || (self.0.is_none() || other.0.is_none()) && self.major() == other.major()
    }

    /// `NCCL_VERSION_CODE`. The major's factor grew in 2.9, to make room for minors past 9.
    pub(crate) fn code(self) -> Option<u32> {
        let (major, minor, patch) = self.0?;
        let factor = if (major, minor) < (2, 9) { 1000 } else { 10_000 };
        Some(u32::from(major) * factor + u32::from(minor) * 100 + u32::from(patch))
    }

    /// The version that has this code, if there is one.
    pub(crate) fn from_code(code: u32) -> Option<Self> {
        let factor = if code < 10_000 { 1000 } else { 10_000 };
        let major = u16::try_from(code / factor).ok().filter(|&major| major > 0)?;
        let version = Self::new(major, (code % factor / 100) as u16, (code % 100) as u16);
        (version.code() == Some(code)).then_some(version)
    }

    /// Reads `X.Y.Z` from the start of `text`, and returns what follows it too.
    pub(crate) fn leading(text: &str) -> Option<(Self, &str)> {
        let (major, rest) = leading_number(text)?;
        let (minor, rest) = leading_number(rest.strip_prefix('.')?)?;
        let (patch, rest) = leading_number(rest.strip_prefix('.')?)?;
        Some((Self::new(major, minor, patch), rest))
    }
}

/// Splits a decimal number off the start of `text`.
pub(crate) fn leading_number(text: &str) -> Option<(u16, &str)> {
    let end = text.find(|c: char| !c.is_ascii_digit()).unwrap_or(text.len());
    Some((text[..end].parse().ok()?, &text[end..]))
}

impl fmt::Display for Version {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.0 {
            Some((major, minor, patch)) => write!(f, "{major}.{minor}.{patch}"),
            None => f.write_str("1.x"),
        }
    }
}

#[cfg(feature = "serde")]
impl serde::Serialize for Version {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn both_formulas_go_both_ways() {
        for (text, code) in [
            ("2.3.5", 2305),
            ("2.8.4", 2804),
            ("2.9.6", 20906),
            ("2.27.7", 22707),
            ("3.0.0", 30000),
        ] {
            let (version, _) = Version::leading(text).unwrap();
            assert_eq!(version.code(), Some(code));
            assert_eq!(Version::from_code(code), Some(version));
        }
    }

    #[test]
    fn a_code_from_the_wrong_formula_is_no_version() {
        for code in [0, 999, 2906, 4707, 20804, u32::MAX] {
            assert_eq!(Version::from_code(code), None, "{code}");
        }
    }
}
