//! Errors in words.
//!
//! Each thread keeps its own latest error, so that ranks running as threads do not garble each
//! other's. The buffers have no destructor, because clients call us from their exit handlers.

use std::{cell::Cell, ffi::c_char, sync::Mutex};

use allfold::Error;

use crate::{Result, abi::*, handle};

/// NUL-terminated UTF-8.
type Text = [u8; 2048];
const EMPTY: Text = [0; 2048];

thread_local! {
    static OF_THREAD: Cell<Text> = const { Cell::new(EMPTY) };
    /// What `ncclGetLastError` last returned a pointer to.
    static SHOWN: Cell<Text> = const { Cell::new(EMPTY) };
}

/// For clients that ask from another thread. Only ever tried, never waited for.
static OF_PROCESS: Mutex<Text> = Mutex::new(EMPTY);

pub(crate) fn record(function: &str, error: &Error) {
    let text = fit(&format!("allfold: {function}: {error}"));
    OF_THREAD.set(text);
    if let Ok(mut shared) = OF_PROCESS.try_lock() {
        *shared = text;
    }
}

pub(crate) fn text(comm: ncclComm_t) -> Result<*const c_char> {
    let failure = handle::find(comm).ok().and_then(|member| member.failure());
    let text = match (failure, OF_THREAD.get()) {
        (Some(error), _) => fit(&format!("allfold: {error}")),
        (None, [0, ..]) => OF_PROCESS.try_lock().map_or(EMPTY, |shared| *shared),
        (None, own) => own,
    };
    SHOWN.set(text);
    Ok(SHOWN.with(|shown| shown.as_ptr().cast_const().cast()))
}

#[allow(non_upper_case_globals)]
pub(crate) fn describe(result: ncclResult_t) -> Result<*const c_char> {
    let words = match result {
        ncclSuccess => c"no error",
        ncclUnhandledCudaError => {
            c"unhandled cuda error (allfold's log and ncclGetLastError give the cause)"
        }
        ncclSystemError => {
            c"unhandled system error (allfold's log and ncclGetLastError give the cause)"
        }
        ncclInternalError => {
            c"internal error in allfold (allfold's log and ncclGetLastError give the cause)"
        }
        ncclInvalidArgument => {
            c"invalid argument (allfold's log and ncclGetLastError give the cause)"
        }
        ncclInvalidUsage => c"invalid usage (allfold's log and ncclGetLastError give the cause)",
        ncclRemoteError => c"remote error: another rank died, left or timed out",
        ncclInProgress => c"operation in progress",
        _ => c"unknown result code",
    };
    Ok(words.as_ptr())
}

/// Cuts between characters, since Python clients decode the text strictly.
fn fit(message: &str) -> Text {
    let mut text = EMPTY;
    let mut length = message.len().min(text.len() - 1);
    while !message.is_char_boundary(length) {
        length -= 1;
    }
    text[..length].copy_from_slice(&message.as_bytes()[..length]);
    text
}

#[cfg(test)]
mod tests {
    use std::ffi::CStr;

    #[test]
    fn a_long_message_is_cut_between_characters() {
        let text = super::fit(&"é".repeat(5000));
        let text = CStr::from_bytes_until_nul(&text).unwrap().to_str().unwrap();
        assert_eq!(text, "é".repeat(1023));
    }
}
