//! The first phases of C translation: line ends, continued lines, comments and tokens.
//!
//! It takes one pass over any bytes. Comments may be in any 8-bit encoding.

/// The code of a header, one logical line per line, without comments or the contents of strings.
pub(super) fn strip(source: &[u8]) -> Result<String, &'static str> {
    let text = String::from_utf8_lossy(source);
    let text = text.trim_start_matches('\u{feff}').replace("\r\n", "\n").replace('\r', "\n");
    let mut spliced = String::with_capacity(text.len());
    for line in text.split_inclusive('\n') {
        // Compilers allow blanks after the backslash.
        spliced.push_str(line.trim_end().strip_suffix('\\').unwrap_or(line));
    }

    let mut code = String::with_capacity(spliced.len());
    let mut rest = spliced.as_str();
    while let Some(start) = rest.find(['/', '"', '\'']) {
        code.push_str(&rest[..start]);
        rest = &rest[start..];
        if let Some(comment) = rest.strip_prefix("/*") {
            rest = comment.split_once("*/").ok_or("is truncated: it ends inside a comment")?.1;
            code.push(' ');
        } else if rest.starts_with("//") {
            rest = &rest[rest.find('\n').unwrap_or(rest.len())..];
        } else if let Some(after) = rest.strip_prefix('/') {
            rest = after;
            code.push('/');
        } else {
            rest = after_literal(rest);
            code.push('"');
        }
    }
    code.push_str(rest);
    Ok(code)
}

/// Skips a quoted literal. One that is never closed, as in `#error don't`, ends with its line.
fn after_literal(text: &str) -> &str {
    let quote = text.as_bytes()[0];
    let mut escaped = false;
    for (at, byte) in text.bytes().enumerate().skip(1) {
        if byte == b'\n' {
            return &text[at..];
        }
        if byte == quote && !escaped {
            return &text[at + 1..];
        }
        escaped = byte == b'\\' && !escaped;
    }
    ""
}

/// Words (names and numbers) and single punctuation marks. A string is one `"`.
pub(super) fn tokens(mut line: &str) -> impl Iterator<Item = &str> {
    std::iter::from_fn(move || {
        line = line.trim_start();
        let first = line.chars().next()?;
        let word =
            line.find(|c: char| !c.is_ascii_alphanumeric() && c != '_').unwrap_or(line.len());
        let token;
        (token, line) = line.split_at(word.max(first.len_utf8()));
        Some(token)
    })
}
