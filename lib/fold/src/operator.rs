//! The reduction operators. The first five are numbered as NCCL numbers them.

use std::{fmt, str::FromStr};

use crate::names::{self, UnknownName};

/// How the ranks' elements are combined.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[repr(u8)]
pub enum Operator {
    /// The sum. Integers wrap.
    Sum = 0,
    /// The product. Integers wrap.
    Prod,
    /// The greatest element: NaN if any is NaN, and +0 above -0.
    Max,
    /// The least element: NaN if any is NaN, and -0 below +0.
    Min,
    /// The sum divided by the number of ranks. Integers truncate toward zero.
    Avg,
    /// The sum of each rank's element times that rank's scalar.
    PreMulSum,
}

impl Operator {
    /// Every operator, in the order of its code.
    pub const ALL: [Self; 6] =
        [Self::Sum, Self::Prod, Self::Max, Self::Min, Self::Avg, Self::PreMulSum];

    /// The operator whose `as u32` is `code`.
    #[inline]
    pub fn from_code(code: u32) -> Option<Self> {
        Self::ALL.get(code as usize).copied()
    }

    /// The name we print, then the others we accept.
    fn names(self) -> &'static [&'static str] {
        match self {
            Self::Sum => &["sum", "add"],
            Self::Prod => &["prod", "product", "mul"],
            Self::Max => &["max", "maximum"],
            Self::Min => &["min", "minimum"],
            Self::Avg => &["avg", "average", "mean"],
            Self::PreMulSum => &["premulsum", "mulsum"],
        }
    }
}

impl fmt::Display for Operator {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.names()[0])
    }
}

impl FromStr for Operator {
    type Err = UnknownName;

    fn from_str(text: &str) -> Result<Self, UnknownName> {
        names::parse("operator", text, &Self::ALL, Self::names)
    }
}
