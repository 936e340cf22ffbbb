//! NCCL's parameter registry, which here holds the settings. A handle is a row of their table.

use std::{
    cell::RefCell,
    ffi::{CStr, CString, c_char, c_int, c_void},
    ptr,
    thread::LocalKey,
};

use allfold::{
    raw,
    settings::{Setting, Settings, TABLE},
};

use crate::{
    Result,
    abi::*,
    argument::{invalid, natural, present, store},
};

type Text = LocalKey<RefCell<CString>>;

thread_local! {
    // What each of three functions last gave this thread a pointer to.
    static BY_HANDLE: RefCell<CString> = RefCell::default();
    static BY_KEY: RefCell<CString> = RefCell::default();
    static KEYS: (Vec<*const c_char>, Vec<CString>) = {
        let names: Vec<_> = TABLE.iter().map(|setting| c_string(setting.name)).collect();
        (names.iter().map(|name| name.as_ptr()).collect(), names)
    };
}

fn c_string(text: &str) -> CString {
    CString::new(text).unwrap_or_default()
}

unsafe fn named(key: *const c_char) -> Result<&'static Setting> {
    // SAFETY: the caller's contract.
    let key = unsafe { CStr::from_ptr(present("key", key)?.as_ptr()) }.to_string_lossy();
    let found = TABLE.iter().find(|setting| setting.name == key);
    found.ok_or_else(|| invalid(format_args!("{key:?} is not one of allfold's settings")))
}

fn bound(handle: ncclParamHandle_t) -> Result<&'static Setting> {
    let found = TABLE.iter().find(|&setting| ptr::addr_eq(setting, handle));
    found.ok_or_else(|| invalid(format_args!("{handle:p} is not a handle from ncclParamBind")))
}

/// Empty if it is not set and its default is no value that could be typed.
fn text(setting: &Setting) -> Result<String> {
    let settings = Settings::load()?;
    let entry = settings.entries().iter().find(|entry| ptr::eq(entry.setting, setting));
    Ok(entry.and_then(|entry| entry.effective()).unwrap_or_default().into())
}

fn lend(keeper: &'static Text, text: &str) -> *const c_char {
    keeper.set(c_string(text));
    keeper.with_borrow(|text| text.as_ptr())
}

pub(crate) unsafe fn bind(handle: *mut ncclParamHandle_t, key: *const c_char) -> Result {
    // SAFETY: the caller's contract.
    unsafe { store("handle", handle, ptr::from_ref(named(key)?).cast_mut().cast()) }
}

pub(crate) unsafe fn integer<T: TryFrom<i64>>(handle: ncclParamHandle_t, value: *mut T) -> Result {
    let setting = bound(handle)?;
    let text = text(setting)?;
    let number =
        setting.integer(&text).and_then(|number| number.try_into().ok()).ok_or_else(|| {
            let (name, wanted) = (setting.name, std::any::type_name::<T>());
            invalid(format_args!("{name} is {text:?}, which is not an integer of type {wanted}"))
        })?;
    // SAFETY: the caller's contract.
    unsafe { store("value", value, number) }
}

pub(crate) unsafe fn string(handle: ncclParamHandle_t, value: *mut *const c_char) -> Result {
    // SAFETY: the caller's contract.
    unsafe { store("value", value, lend(&BY_HANDLE, &text(bound(handle)?)?)) }
}

pub(crate) unsafe fn bytes(
    handle: ncclParamHandle_t,
    value: *mut c_void,
    room: c_int,
    length: *mut c_int,
) -> Result {
    let (setting, value) = (bound(handle)?, present("value", value)?);
    let text = text(setting)?;
    let bytes = match setting.integer(&text) {
        Some(number) => number.to_ne_bytes().into(),
        None => c_string(&text).into_bytes_with_nul(),
    };
    // SAFETY: the caller's contract, and the bytes fit.
    unsafe {
        store("length", length, 0)?;
        if bytes.len() > natural("room", room)? {
            return Err(invalid(format_args!("{} needs {} bytes", setting.name, bytes.len())));
        }
        value.as_ptr().cast::<u8>().copy_from(bytes.as_ptr(), bytes.len());
        store("length", length, bytes.len() as c_int)
    }
}

pub(crate) unsafe fn by_key(
    key: *const c_char,
    value: *mut *const c_char,
    length: *mut c_int,
) -> Result {
    // SAFETY: the caller's contract.
    unsafe {
        let text = text(named(key)?)?;
        store("value", value, lend(&BY_KEY, &text))?;
        store("length", length, text.len() as c_int)
    }
}

pub(crate) unsafe fn keys(keys: *mut *mut *const c_char, count: *mut c_int) -> Result {
    // SAFETY: the caller's contract.
    unsafe {
        store("keys", keys, KEYS.with(|(pointers, _)| pointers.as_ptr().cast_mut()))?;
        store("count", count, TABLE.len() as c_int)
    }
}

pub(crate) fn dump() -> Result {
    for entry in Settings::load()?.entries() {
        let (name, value) = (entry.setting.name, entry.effective().unwrap_or_default());
        raw::print(&format!("{name}={value} ({})", entry.source));
    }
    Ok(())
}
