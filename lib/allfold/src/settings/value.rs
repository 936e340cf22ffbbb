//! Reading a setting's value as people type it. `None` means that the text is not such a value.

use std::{
    ffi::{CString, OsStr},
    ops::RangeInclusive,
    os::unix::ffi::OsStrExt,
    ptr,
    time::Duration,
};

use allfold_bootstrap::{Family, Transports};
use allfold_cuda::Distance;
use tracing::level_filters::LevelFilter;

/// Removes spaces and one pair of quotes from around a value.
pub(super) fn unquote(value: &OsStr) -> &OsStr {
    fn trim(bytes: &[u8]) -> &[u8] {
        str::from_utf8(bytes).map_or(bytes.trim_ascii(), |text| text.trim().as_bytes())
    }
    OsStr::from_bytes(match trim(value.as_bytes()) {
        [b'"', within @ .., b'"'] | [b'\'', within @ .., b'\''] => trim(within),
        bare => bare,
    })
}

pub(super) fn switch(text: &str) -> Option<bool> {
    match &*text.to_ascii_lowercase() {
        "1" | "true" | "on" | "yes" | "y" => Some(true),
        "0" | "false" | "off" | "no" | "n" => Some(false),
        _ => None,
    }
}

/// A number as NCCL reads it: in any of C's bases, and up to the first character that is no digit.
pub(super) fn nccl_number(text: &str) -> Option<u64> {
    let text =
        CString::new(text).ok().filter(|_| text.starts_with(|c: char| c.is_ascii_digit()))?;
    // SAFETY: `text` ends in a NUL, and the place for its end may be null.
    Some(unsafe { libc::strtoull(text.as_ptr(), ptr::null_mut(), 0) })
}

/// Any number but zero turns one of NCCL's switches on.
pub(super) fn nccl_switch(text: &str) -> Option<bool> {
    switch(text).or_else(|| Some(nccl_number(text)? != 0))
}

/// A length of time, or `Some(None)` for no limit.
pub(super) fn limit(text: &str) -> Option<Option<Duration>> {
    let text = text.to_ascii_lowercase();
    if switch(&text) == Some(false) || ["none", "never", "inf", "infinite"].contains(&&*text) {
        return Some(None);
    }
    let (number, unit) = text.split_at(text.trim_end_matches(char::is_alphabetic).len());
    let unit = match unit {
        "ms" => 0.001,
        "" | "s" | "sec" | "secs" | "second" | "seconds" => 1.0,
        "m" | "min" | "mins" | "minute" | "minutes" => 60.0,
        "h" | "hr" | "hrs" | "hour" | "hours" => 3600.0,
        "d" | "day" | "days" => 86400.0,
        _ => return None,
    };
    let time = Duration::try_from_secs_f64(number.trim().parse::<f64>().ok()? * unit).ok()?;
    Some((!time.is_zero()).then_some(time))
}

pub(super) fn transports(text: &str) -> Option<Transports> {
    let text = text.to_ascii_lowercase();
    if text == "auto" {
        return Some(Transports::default());
    }
    let mut chosen = Transports { shm: false, tcp: false, rdma: false, plugin: false };
    for name in text.split([',', ';', '+', ' ', '\t']).filter(|name| !name.is_empty()) {
        match name {
            "shm" => chosen.shm = true,
            "tcp" => chosen.tcp = true,
            "rdma" => chosen.rdma = true,
            "plugin" | "plug-in" => chosen.plugin = true,
            _ => return None,
        }
    }
    (chosen.shm || chosen.tcp || chosen.rdma || chosen.plugin).then_some(chosen)
}

pub(super) fn ports(text: &str) -> Option<RangeInclusive<u16>> {
    let (first, last) = text.split_once(['-', ':', '–']).unwrap_or((text, text));
    let (first, last) = (first.trim().parse().ok()?, last.trim().parse().ok()?);
    (0 < first && first <= last).then_some(first..=last)
}

pub(super) fn level(text: &str) -> Option<LevelFilter> {
    match &*text.to_ascii_lowercase() {
        "none" => Some(LevelFilter::OFF),
        "warning" => Some(LevelFilter::WARN),
        name => match switch(name) {
            Some(on) => Some(if on { LevelFilter::INFO } else { LevelFilter::OFF }),
            None => name.parse().ok(),
        },
    }
}

/// NCCL's `INFO` has its choice of algorithms in it, so it is our `debug`.
pub(super) fn nccl_level(text: &str) -> Option<LevelFilter> {
    match &*text.to_ascii_lowercase() {
        "version" | "warn" | "warning" | "abort" => Some(LevelFilter::WARN),
        "info" | "debug" => Some(LevelFilter::DEBUG),
        "trace" => Some(LevelFilter::TRACE),
        _ => None,
    }
}

/// NCCL's distances that lie between two of ours count as the shorter one. Its numbers are from
/// before NVLink had a level.
pub(super) fn distance(text: &str) -> Option<Distance> {
    Some(match (&*text.to_ascii_uppercase(), nccl_number(text)) {
        ("LOC", _) | (_, Some(0)) => Distance::Loc,
        ("NVL" | "NVB" | "C2C", _) => Distance::Nvl,
        ("PIX", _) | (_, Some(1)) => Distance::Pix,
        ("PXB" | "P2C" | "PXN", _) | (_, Some(2)) => Distance::Pxb,
        ("PHB", _) | (_, Some(3)) => Distance::Phb,
        ("SYS", _) | (_, Some(4..)) => Distance::Sys,
        _ => return None,
    })
}

pub(super) fn number_in(text: &str, range: RangeInclusive<u8>) -> Option<u8> {
    nccl_number(text)?.try_into().ok().filter(|number| range.contains(number))
}

/// An empty list stands for `none`.
pub(super) fn plugins(text: &str) -> Option<Vec<String>> {
    let names = text.split(',').map(str::trim).filter(|name| !name.is_empty());
    let names: Vec<_> = names.map(String::from).collect();
    let is_off = names.first()?.eq_ignore_ascii_case("none");
    Some(if is_off { Vec::new() } else { names })
}

pub(super) fn family(text: &str) -> Option<Family> {
    match &*text.to_ascii_lowercase() {
        "af_inet" | "inet" | "ipv4" => Some(Family::V4),
        "af_inet6" | "inet6" | "ipv6" => Some(Family::V6),
        _ => None,
    }
}

/// Checks the form `host:port`, leaving the host for the resolver.
pub(super) fn address(text: &str) -> Option<String> {
    let (host, port) = text.rsplit_once(':')?;
    let host = host.strip_prefix("tcp://").unwrap_or(host).trim();
    let port = port.trim().parse::<u16>().ok().filter(|&port| port != 0)?;
    (!host.is_empty()).then(|| format!("{host}:{port}"))
}
