//! A range of NCCL versions that a build asks for.

use semver::VersionReq;

use crate::{Problem, Version};

pub(crate) struct Requirement(VersionReq);

impl Requirement {
    /// Reads a `semver` range, also with pip's `==` and with npm's spaces in place of commas.
    pub(crate) fn parse(typed: &str) -> Result<Self, Problem> {
        let text = typed.replace("==", "=");
        let mut range = String::new();
        let words =
            text.split(|c: char| c.is_whitespace() || c == ',').filter(|word| !word.is_empty());
        for word in words {
            if !range.is_empty() && !range.ends_with(['<', '>', '=', '~', '^']) {
                range.push(',');
            }
            range.push_str(word);
        }
        VersionReq::parse(&range).map(Self).map_err(|error| {
            Problem::unknown(
                format!("{typed:?} is not a range of versions: {error}"),
                "write it like \">=2.18, <3\"",
            )
        })
    }

    /// Whether the version of `subject` (a path) is in the range.
    pub(crate) fn admits(&self, subject: &str, version: Version) -> Result<(), Problem> {
        let range = &self.0;
        let matches = |(major, minor, patch): (u16, u16, u16)| {
            range.matches(&semver::Version::new(major.into(), minor.into(), patch.into()))
        };
        // An unnumbered NCCL 1 is any one of that series, which ended at 1.3.
        let series = (0..=3).flat_map(|minor| (0..=9).map(move |patch| (1, minor, patch)));
        let possible: Vec<_> =
            version.numbers().map_or_else(|| series.collect(), |exact| vec![exact]);
        let mend = format!("install an NCCL that is {range} and point NCCL_ROOT at it");
        match possible.iter().filter(|numbers| matches(**numbers)).count() {
            0 => Err(Problem::disagree(
                format!("{subject} is NCCL {version}, but {range} is required"),
                mend,
            )),
            all if all == possible.len() => Ok(()),
            _ => Err(Problem::unknown(
                format!(
                    "{subject} is NCCL 1, which does not record enough to tell whether it is {range}"
                ),
                "require just \"1\", or move to NCCL 2",
            )),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Verdict;

    fn verdict(range: &str, version: Version) -> Verdict {
        let outcome = Requirement::parse(range).and_then(|range| range.admits("x", version));
        outcome.map_or_else(|problem| problem.verdict, |()| Verdict::Agree)
    }

    #[test]
    fn reads_ranges_as_they_are_typed() {
        for range in [
            ">=2.18, <3",
            ">=2.18,<3",
            ">= 2.18 < 3",
            " >=2.18, <3,\n",
            "==2.18.1",
            "~2.18",
            "2.18.*",
        ] {
            assert_eq!(verdict(range, Version::new(2, 18, 1)), Verdict::Agree, "{range:?}");
            assert_eq!(verdict(range, Version::new(2, 9, 9)), Verdict::Disagree, "{range:?}");
        }
        for range in ["", "new", ">=", "=>2.18"] {
            assert_eq!(verdict(range, Version::new(2, 18, 1)), Verdict::Unknown, "{range:?}");
        }
    }

    #[test]
    fn nccl_1_is_judged_only_where_its_minor_does_not_matter() {
        assert_eq!(verdict("1", Version::ONE_X), Verdict::Agree);
        assert_eq!(verdict(">=2", Version::ONE_X), Verdict::Disagree);
        assert_eq!(verdict(">=1.3", Version::ONE_X), Verdict::Unknown);
    }
}
