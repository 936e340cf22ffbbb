//! `ALLFOLD_ENABLE=0`: finds NVIDIA's library, so that every call can be passed on to it.
//!
//! Once we are preloaded, the loader takes us for any `libnccl.so.2` and never opens the real one.
//! So we look where it would have: among the loaded objects, and along each one's search path.

use std::{
    ffi::{CStr, CString, OsStr, c_char, c_int, c_uint, c_void},
    io::Write,
    os::unix::ffi::OsStrExt,
    path::{Path, PathBuf},
    ptr::{self, NonNull},
    sync::atomic::{AtomicBool, AtomicPtr, Ordering},
};

use allfold::Error;

use crate::Result;

const FILE: &str = "libnccl.so.2";

/// The choice is made once, at the first call. Threads that race to make it reach the same one.
static ENABLED: AtomicBool = AtomicBool::new(false);
static THEIR_LIBRARY: AtomicPtr<c_void> = AtomicPtr::new(ptr::null_mut());

/// One function of NVIDIA's library.
pub(crate) struct Symbol {
    /// NUL-terminated.
    name: &'static str,
    address: AtomicPtr<c_void>,
}

impl Symbol {
    pub(crate) const fn new(name: &'static str) -> Self {
        assert!(CStr::from_bytes_with_nul(name.as_bytes()).is_ok());
        Self { name, address: AtomicPtr::new(ptr::null_mut()) }
    }

    /// Where to send the call, or `None` if it is allfold's to serve.
    #[inline]
    pub(crate) fn address(&self) -> Result<Option<NonNull<c_void>>> {
        if ENABLED.load(Ordering::Relaxed) { Ok(None) } else { self.resolve() }
    }

    #[cold]
    fn resolve(&self) -> Result<Option<NonNull<c_void>>> {
        // Acquire and release, here and below, publish the library's initialisation.
        if let Some(address) = NonNull::new(self.address.load(Ordering::Acquire)) {
            return Ok(Some(address));
        }
        let Some(library) = their_library().inspect_err(complain_once)? else { return Ok(None) };
        // SAFETY: the library is open and the name is NUL-terminated.
        let address = unsafe { libc::dlsym(library.as_ptr(), self.name.as_ptr().cast()) };
        self.address.store(address, Ordering::Release);
        NonNull::new(address).map(Some).ok_or_else(|| {
            Error::InvalidUsage("NVIDIA's library is too old to have this function".into())
        })
    }
}

fn their_library() -> Result<Option<NonNull<c_void>>> {
    if let Some(library) = NonNull::new(THEIR_LIBRARY.load(Ordering::Acquire)) {
        return Ok(Some(library));
    }
    if allfold::settings::enabled()? {
        ENABLED.store(true, Ordering::Relaxed);
        return Ok(None);
    }
    let library = candidates().iter().find_map(|path| open_if_theirs(path)).ok_or_else(|| {
        Error::InvalidUsage(format!(
            "ALLFOLD_ENABLE is off, but there is no other {FILE} on this program's library path: \
             add the folder of NVIDIA's to LD_LIBRARY_PATH, or unset ALLFOLD_ENABLE"
        ))
    })?;
    THEIR_LIBRARY.store(library.as_ptr(), Ordering::Release);
    Ok(Some(library))
}

/// Every call fails from here on, and many clients print only the code.
fn complain_once(error: &Error) {
    static SAID: AtomicBool = AtomicBool::new(false);
    if !SAID.swap(true, Ordering::Relaxed) {
        let _ = writeln!(std::io::stderr(), "allfold: {error}");
    }
}

/// Paths that may be NVIDIA's library, likeliest first.
fn candidates() -> Vec<PathBuf> {
    let objects = loaded_objects();
    let paths = || objects.iter().map(|name| Path::new(OsStr::from_bytes(name.to_bytes())));
    let is_nccl =
        |path: &&Path| path.file_name().is_some_and(|n| n.as_bytes().starts_with(b"libnccl.so"));
    let loaded = paths().filter(is_nccl).map(Path::to_owned);

    // A framework's own run path must beat the system's folders, which end every object's list.
    let lists: Vec<Vec<PathBuf>> = objects.iter().map(|name| search_path(name)).collect();
    let (shared, particular): (Vec<_>, Vec<_>) =
        lists.iter().flatten().partition(|folder| lists.iter().all(|list| list.contains(folder)));
    let wheels = paths()
        .flat_map(Path::ancestors)
        .filter(|folder| folder.ends_with("site-packages") || folder.ends_with("dist-packages"))
        .map(|folder| folder.join("nvidia/nccl/lib"));
    let folders = particular.into_iter().cloned().chain(wheels).chain(shared.into_iter().cloned());

    let mut seen = std::collections::HashSet::new();
    let all = loaded.chain(folders.map(|folder| folder.join(FILE)));
    all.filter(|path| seen.insert(path.clone()) && path.is_file()).collect()
}

/// Opens the file, unless it is a copy of allfold or no NCCL at all.
fn open_if_theirs(path: &Path) -> Option<NonNull<c_void>> {
    let path = CString::new(path.as_os_str().as_bytes()).ok()?;
    // SAFETY: the names are NUL-terminated, and this is a library that the program would have loaded.
    unsafe {
        let library = NonNull::new(libc::dlopen(path.as_ptr(), libc::RTLD_NOW | libc::RTLD_LOCAL))?;
        let has = |name: &CStr| !libc::dlsym(library.as_ptr(), name.as_ptr()).is_null();
        if has(c"ncclGetUniqueId") && !has(c"allfoldGetVersion") {
            return Some(library);
        }
        libc::dlclose(library.as_ptr());
    }
    None
}

/// The file names of the program (which is empty) and of its libraries.
fn loaded_objects() -> Vec<CString> {
    unsafe extern "C" fn note(
        info: *mut libc::dl_phdr_info,
        _: usize,
        names: *mut c_void,
    ) -> c_int {
        // SAFETY: the loader passes a valid record, and the vector given below.
        let (name, names) = unsafe { ((*info).dlpi_name, &mut *names.cast::<Vec<CString>>()) };
        if !name.is_null() {
            // SAFETY: the loader's names are NUL-terminated.
            names.push(unsafe { CStr::from_ptr(name) }.to_owned());
        }
        0
    }
    let mut names = Vec::new();
    // SAFETY: the vector outlives the call.
    unsafe { libc::dl_iterate_phdr(Some(note), (&raw mut names).cast()) };
    names.retain(|name: &CString| name.is_empty() || name.as_bytes().contains(&b'/'));
    names
}

/// The head of glibc's `Dl_serinfo`, and each of the entries that follow it.
#[derive(Clone, Copy, Default)]
#[repr(C)]
struct SearchRecord {
    /// The bytes of the whole list; in an entry, the address of a folder's name.
    word: usize,
    /// The number of entries.
    count: c_uint,
}

/// The folders in which the loader looks for `object`'s dependencies.
fn search_path(object: &CStr) -> Vec<PathBuf> {
    let name = if object.is_empty() { ptr::null() } else { object.as_ptr() };
    // SAFETY: this follows dlinfo(3): ask for the size, then have a buffer of that size filled.
    unsafe {
        let handle = libc::dlopen(name, libc::RTLD_LAZY | libc::RTLD_NOLOAD);
        if handle.is_null() {
            return Vec::new();
        }
        let mut records = vec![SearchRecord::default(); 2];
        let mut folders = Vec::new();
        if libc::dlinfo(handle, libc::RTLD_DI_SERINFOSIZE, records.as_mut_ptr().cast()) == 0 {
            let head = records[0];
            records.resize(head.word / size_of::<SearchRecord>() + 2, head);
            if libc::dlinfo(handle, libc::RTLD_DI_SERINFO, records.as_mut_ptr().cast()) == 0 {
                for entry in &records[1..=head.count as usize] {
                    let folder = CStr::from_ptr(entry.word as *const c_char);
                    folders.push(OsStr::from_bytes(folder.to_bytes()).into());
                }
            }
        }
        libc::dlclose(handle);
        folders
    }
}
