//! Numbers and names as people read them.

/// `text` with its control characters spelt out, so that it cannot steer a terminal.
pub fn printable(text: &str) -> String {
    let spelt =
        |it: char| if it.is_control() { it.escape_default().to_string() } else { it.into() };
    text.chars().map(spelt).collect()
}

/// A number of bytes, in powers of 1000.
pub fn bytes(count: f64) -> String {
    let units = [(1e12, "TB"), (1e9, "GB"), (1e6, "MB"), (1e3, "kB")];
    match units.into_iter().find(|&(unit, _)| count >= unit) {
        Some((unit, name)) => format!("{:.1} {name}", count / unit),
        None => format!("{count:.0} B"),
    }
}

pub(crate) fn duration(seconds: f64) -> String {
    match seconds {
        ..1.0 => format!("{:.0} ms", seconds * 1e3),
        ..120.0 => format!("{seconds:.1} s"),
        _ => format!("{:.0} min", seconds / 60.0),
    }
}

/// Ascending ranks as `0-2, 5`, cut short if there are many runs.
pub(crate) fn ranks(ranks: &[u32]) -> String {
    const MOST_RUNS: usize = 6;
    let runs = ranks.chunk_by(|a, b| a + 1 == *b).map(|run| match run {
        [first, .., last] => format!("{first}-{last}"),
        _ => run[0].to_string(),
    });
    let mut runs: Vec<_> = runs.take(MOST_RUNS + 1).collect();
    if let Some(more) = runs.get_mut(MOST_RUNS) {
        *more = format!("... ({} in all)", ranks.len());
    }
    runs.join(", ")
}

/// What a communicator is called: its name if it has one, and the start of its id.
pub(crate) fn title(id: &str, name: Option<&str>) -> String {
    let id: String = id.chars().take(8).collect();
    name.map_or(id.clone(), |name| format!("{name} ({id})"))
}
