//! Files of `NAME=value` lines, as an editor or a shell script would leave them.

use std::{
    fs::File,
    io::{self, Read},
    path::Path,
};

const MAX_BYTES: u64 = 1 << 20;

/// One line that is neither blank nor a comment.
#[derive(Debug, PartialEq, Eq)]
pub(super) struct Line<'a> {
    pub(super) number: usize,
    /// The name in capitals and the value, if the line has that form.
    pub(super) assignment: Option<(String, &'a str)>,
}

pub(super) fn read(path: &Path) -> io::Result<String> {
    let mut bytes = Vec::new();
    File::open(path)?.take(MAX_BYTES + 1).read_to_end(&mut bytes)?;
    if bytes.len() as u64 > MAX_BYTES {
        return Err(io::Error::other("it is longer than 1 MiB"));
    }
    // UTF-16 is what Windows PowerShell's `>` writes.
    let wide = |pairs: &[u8], unit: fn([u8; 2]) -> u16| {
        String::from_utf16_lossy(
            &pairs.as_chunks().0.iter().map(|&pair| unit(pair)).collect::<Vec<_>>(),
        )
    };
    let text = match &bytes[..] {
        [0xFF, 0xFE, rest @ ..] => wide(rest, u16::from_le_bytes),
        [0xFE, 0xFF, rest @ ..] => wide(rest, u16::from_be_bytes),
        [0xEF, 0xBB, 0xBF, rest @ ..] | rest => String::from_utf8_lossy(rest).into_owned(),
    };
    Ok(text.replace("\r\n", "\n").replace('\r', "\n"))
}

pub(super) fn lines(text: &str) -> impl Iterator<Item = Line<'_>> {
    let numbered = text.lines().map(str::trim).zip(1..);
    numbered
        .filter(|(line, _)| !line.is_empty() && !line.starts_with(['#', ';']))
        .map(|(line, number)| Line { number, assignment: assignment(line) })
}

fn assignment(line: &str) -> Option<(String, &str)> {
    let (name, value) = line.split_once('=')?;
    let name = match name.split_whitespace().collect::<Vec<_>>()[..] {
        [name] | ["export", name] => name,
        _ => return None,
    };
    // As in a shell, a comment starts at a `#` that follows a space and is outside quotes.
    let start = value.len() - value.trim_start().len();
    let quoted = match value[start..].chars().next() {
        Some(quote @ ('"' | '\'')) => start + value[start + 1..].find(quote)? + 2,
        _ => 0,
    };
    let is_comment = |&(at, _): &(usize, &str)| {
        at >= quoted && (at == quoted && at > 0 || value[..at].ends_with(char::is_whitespace))
    };
    let end = value.match_indices('#').find(is_comment).map_or(value.len(), |(at, _)| at);
    Some((name.to_ascii_uppercase(), &value[..end]))
}
