//! The function that plug-ins log through.

use std::ffi::{CStr, c_char, c_int, c_ulong};
use std::sync::Mutex;

use allfold_os::{PerProcess, lock};

const WARN: c_int = 2;

/// A plug-in returns only a number, and says what went wrong in its log.
static LAST_WARNING: PerProcess<Mutex<String>> = PerProcess::new();

pub(super) fn take_warning() -> String {
    std::mem::take(&mut lock(LAST_WARNING.get()))
}

macro_rules! logger {
    ($($word:ident)*; $($float:ident)*) => {
        /// Stands for a function like `printf`, which Rust cannot define. On Linux, x86-64 and
        /// AArch64 pass variable arguments as they do fixed ones, so those that are declared here
        /// reach `snprintf` as they came. It reads only as many as the format names.
        ///
        /// # Safety
        /// The format is a C string that fits the arguments.
        pub(super) unsafe extern "C" fn log(
            level: c_int,
            _subsystem: c_ulong,
            _file: *const c_char,
            _line: c_int,
            format: *const c_char,
            $($word: usize,)*
            $($float: f64,)*
        ) {
            let mut text = [0_u8; 1024];
            // SAFETY: the caller's promise. Each conversion takes at most three arguments.
            unsafe {
                let format = CStr::from_ptr(format);
                let count = |byte| format.to_bytes().iter().filter(|&&it| it == byte).count();
                if count(b'%') + count(b'*') > [$($word),*].len() {
                    return show(level, format);
                }
                libc::snprintf(text.as_mut_ptr().cast(), text.len(), format.as_ptr(), $($word,)* $($float),*);
            }
            show(level, CStr::from_bytes_until_nul(&text).unwrap_or_default());
        }
    };
}
logger!(a b c d e f g h i j k l m n o p; q r s t u v w x);

/// Plug-ins also warn when a peer has merely finished, so a warning waits for an error to join.
fn show(level: c_int, text: &CStr) {
    let text = text.to_string_lossy();
    tracing::debug!("the network plug-in says: {}", text.trim_end());
    if level == WARN {
        *lock(LAST_WARNING.get()) = text.trim_end().into();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn words_and_floats_are_formatted_whether_they_come_in_registers_or_not() {
        type Variadic =
            unsafe extern "C" fn(c_int, c_ulong, *const c_char, c_int, *const c_char, ...);
        // SAFETY: this is how a plug-in calls it, and the arguments fit the format.
        unsafe {
            let log: Variadic = std::mem::transmute(log as *const ());
            let format = c"%s %.1f %d %d %d %d %zu %.1f %s\n".as_ptr();
            log(
                WARN,
                0,
                c"".as_ptr(),
                0,
                format,
                c"a".as_ptr(),
                0.5,
                -1,
                2,
                3,
                4,
                1_usize << 40,
                1.5,
                c"z".as_ptr(),
            );
        }
        assert_eq!(take_warning(), "a 0.5 -1 2 3 4 1099511627776 1.5 z");
    }
}
