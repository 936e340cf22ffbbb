//! Reading the names of types and operators as people type them.

/// A name that is not an element type or operator.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("unknown {kind} {given:?}: choose one of {choices}")]
pub struct UnknownName {
    kind: &'static str,
    given: String,
    choices: String,
}

/// Finds the value that has `text` among its names, whatever its case, `_`, `-` and spaces.
pub(crate) fn parse<T: Copy>(
    kind: &'static str,
    text: &str,
    values: &[T],
    names: fn(T) -> &'static [&'static str],
) -> Result<T, UnknownName> {
    let plain = text.trim().replace(['_', '-'], "").to_ascii_lowercase();
    let bare = plain.strip_prefix("nccl").or(plain.strip_prefix("torch.")).unwrap_or(&plain);
    values.iter().copied().find(|&value| names(value).contains(&bare)).ok_or_else(|| UnknownName {
        kind,
        given: text.to_owned(),
        choices: values.iter().map(|&value| names(value)[0]).collect::<Vec<_>>().join(", "),
    })
}
