//! As much of the C preprocessor as a version needs.
//!
//! The user's compiler flags are not known, so a condition is true, false or undecided. A macro
//! that an undecided condition could give two values is reported as such, never guessed.

use std::collections::HashMap;

use super::lex::tokens;
use crate::Version;
use crate::file::Unreadable;

/// Whether the compiler sees a line. `min` is "and", `max` is "or".
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Seen {
    No,
    Maybe,
    Yes,
}

impl Seen {
    fn not(self) -> Self {
        match self {
            Self::No => Self::Yes,
            Self::Maybe => Self::Maybe,
            Self::Yes => Self::No,
        }
    }
}

/// One `#if`, up to its `#endif`.
struct Conditional {
    outside: Seen,
    earlier_branch_taken: Seen,
}

struct Macro<'a> {
    body: Vec<&'a str>,
    defined: Seen,
    /// Another value that it may have.
    rival: Option<String>,
}

/// A header after preprocessing.
#[derive(Default)]
pub(super) struct Unit<'a> {
    macros: HashMap<&'a str, Macro<'a>>,
    /// The lines of C that every compiler sees.
    pub(super) lines: Vec<&'a str>,
}

impl<'a> Unit<'a> {
    /// Takes the output of `lex::strip`.
    pub(super) fn new(code: &'a str) -> Result<Self, Unreadable> {
        const STRAY: &str = "has an #else or #endif without an #if";
        let mut unit = Self::default();
        let mut open: Vec<Conditional> = Vec::new();
        let mut seen = Seen::Yes;
        let mut lines = code.lines().map(str::trim).filter(|line| !line.is_empty()).peekable();
        while let Some(line) = lines.next() {
            let Some(directive) = line.strip_prefix('#') else {
                if seen == Seen::Yes {
                    unit.lines.push(line);
                }
                continue;
            };
            let words: Vec<_> = tokens(directive).collect();
            match words.as_slice() {
                [keyword @ ("if" | "ifdef" | "ifndef" | "elif" | "else"), condition @ ..] => {
                    if keyword.starts_with("if") {
                        open.push(Conditional { outside: seen, earlier_branch_taken: Seen::No });
                    }
                    let holds = unit.decide(keyword, condition, lines.peek().unwrap_or(&""));
                    let conditional = open.last_mut().ok_or(STRAY)?;
                    let taken = conditional.earlier_branch_taken;
                    seen = conditional.outside.min(taken.not()).min(holds);
                    conditional.earlier_branch_taken = taken.max(holds);
                }
                ["endif", ..] => seen = open.pop().ok_or(STRAY)?.outside,
                ["define", name, body @ ..] if seen != Seen::No => unit.define(name, body, seen),
                ["undef", name] if seen == Seen::Yes => drop(unit.macros.remove(name)),
                _ => {}
            }
        }
        if open.is_empty() { Ok(unit) } else { Err("is truncated: an #if has no #endif".into()) }
    }

    fn define(&mut self, name: &'a str, body: &[&'a str], seen: Seen) {
        let mut new = Macro { body: body.to_vec(), defined: seen, rival: None };
        if let Some(old) = self.macros.remove(name) {
            new.defined = seen.max(old.defined);
            new.rival = if old.body == body { old.rival } else { Some(old.body.concat()) };
        }
        self.macros.insert(name, new);
    }

    fn decide(&self, keyword: &str, condition: &[&str], next_line: &str) -> Seen {
        let is_defined = |name: &str| match self.macros.get(name) {
            Some(known) => known.defined,
            // An include guard or a default: nobody else is expected to define it.
            None if tokens(next_line).take(3).eq(["#", "define", name]) => Seen::No,
            None => Seen::Maybe,
        };
        match (keyword, unbracket(condition)) {
            ("else", _) => Seen::Yes,
            ("ifdef", [name]) | (_, ["defined", name] | ["defined", "(", name, ")"]) => {
                is_defined(name)
            }
            ("ifndef", [name]) | (_, ["!", "defined", name] | ["!", "defined", "(", name, ")"]) => {
                is_defined(name).not()
            }
            (_, [number]) => match literal(number) {
                Some(0) => Seen::No,
                Some(_) => Seen::Yes,
                None => Seen::Maybe,
            },
            _ => Seen::Maybe,
        }
    }

    /// The value of a macro, or `None` if the header does not define it.
    pub(super) fn number(&self, name: &str) -> Result<Option<u32>, Unreadable> {
        let Some(found) = self.macros.get(name) else { return Ok(None) };
        let text = |body: &str| body.chars().take(40).collect::<String>();
        let body = text(&found.body.concat());
        if let Some(rival) = &found.rival {
            return Err(format!("defines {name} both as `{}` and as `{body}`", text(rival)));
        }
        let value = self.evaluate(&found.body, 4);
        value
            .map(Some)
            .ok_or_else(|| format!("defines {name} as `{body}`, which is not a plain number"))
    }

    fn evaluate(&self, body: &[&str], depth_left: u8) -> Option<u32> {
        let depth_left = depth_left.checked_sub(1)?;
        match unbracket(body) {
            [word] => literal(word).or_else(|| {
                let other = self.macros.get(word).filter(|other| other.rival.is_none())?;
                self.evaluate(&other.body, depth_left)
            }),
            ["NCCL_VERSION", "(", major, ",", minor, ",", patch, ")"] => {
                let part = |word| u16::try_from(self.evaluate(&[word], depth_left)?).ok();
                Version::new(part(major)?, part(minor)?, part(patch)?).code()
            }
            _ => None,
        }
    }
}

fn unbracket<'t, 'a>(mut words: &'t [&'a str]) -> &'t [&'a str] {
    while let ["(", inner @ .., ")"] = words {
        words = inner;
    }
    words
}

fn literal(word: &str) -> Option<u32> {
    let digits = word.trim_end_matches(['u', 'U', 'l', 'L']);
    match digits.strip_prefix("0x").or_else(|| digits.strip_prefix("0X")) {
        Some(hexadecimal) => u32::from_str_radix(hexadecimal, 16).ok(),
        None => u32::from_str_radix(digits, if digits.starts_with('0') { 8 } else { 10 }).ok(),
    }
}
