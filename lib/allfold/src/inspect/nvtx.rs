//! NVTX ranges, for profilers such as Nsight.
//!
//! NVTX has no library. A profiler names its own in a variable, and whoever wants to make ranges loads
//! that and hands it tables, which it fills with its functions.

use std::{
    ffi::{CString, c_char, c_int, c_uint, c_void},
    fmt, mem,
    path::Path,
    ptr,
    sync::{
        OnceLock,
        atomic::{AtomicPtr, Ordering::Relaxed},
    },
};

use libloading::Library;

type Function = AtomicPtr<c_void>;

/// How many functions each of NVTX's modules has room for, from module 1 on.
const MODULES: [usize; 6] = [16, 9, 15, 7, 16, 7];
/// In the first module.
const RANGE_PUSH: usize = 9;
const RANGE_POP: usize = 11;

static FUNCTIONS: [[Function; 16]; 6] =
    [const { [const { Function::new(ptr::null_mut()) }; 16] }; 6];

extern "C" fn module_table(
    module: c_uint,
    table: *mut *mut *const Function,
    size: *mut c_uint,
) -> c_int {
    let index = (module as usize).wrapping_sub(1);
    let Some(&count) = MODULES.get(index) else { return 0 };
    // The first place and the last are empty.
    let places = FUNCTIONS[index][1..count].iter().map(ptr::from_ref);
    let places: Vec<_> = [ptr::null()].into_iter().chain(places).chain([ptr::null()]).collect();
    // SAFETY: the profiler passes places to write, or null.
    unsafe {
        if !table.is_null() {
            *table = places.leak().as_mut_ptr();
        }
        if !size.is_null() {
            *size = count as c_uint;
        }
    }
    1
}

extern "C" fn export_table(id: u32) -> *const c_void {
    extern "C" fn note_version(_: u32) {}
    #[repr(C)]
    struct Callbacks(usize, extern "C" fn(c_uint, *mut *mut *const Function, *mut c_uint) -> c_int);
    #[repr(C)]
    struct Version(usize, u32, u32, extern "C" fn(u32));
    static CALLBACKS: Callbacks = Callbacks(size_of::<Callbacks>(), module_table);
    static VERSION: Version = Version(size_of::<Version>(), 3, 0, note_version);
    match id {
        1 => ptr::from_ref(&CALLBACKS).cast(),
        3 => ptr::from_ref(&VERSION).cast(),
        _ => ptr::null(),
    }
}

/// A profiler's functions.
pub(crate) struct Nvtx {
    push: unsafe extern "C" fn(*const c_char) -> c_int,
    pop: unsafe extern "C" fn() -> c_int,
}

/// Ends its range when it is dropped, on the thread that began it.
pub(crate) struct Range(&'static Nvtx);

impl Nvtx {
    /// The first `tool` that is given serves the process.
    pub(crate) fn get(tool: &Path) -> Option<&'static Self> {
        static LOADED: OnceLock<Option<Nvtx>> = OnceLock::new();
        let warn = |error: &_| tracing::warn!("NVTX_INJECTION64_PATH is ignored: {error}");
        LOADED.get_or_init(|| Self::load(tool).inspect_err(warn).ok().flatten()).as_ref()
    }

    fn load(tool: &Path) -> Result<Option<Self>, libloading::Error> {
        type Initialize = unsafe extern "C" fn(extern "C" fn(u32) -> *const c_void) -> c_int;
        // SAFETY: these are NVTX's signatures, and the library stays loaded.
        unsafe {
            let library = Box::leak(Box::new(Library::new(tool)?));
            let is_on = library.get::<Initialize>("InitializeInjectionNvtx2")?(export_table) != 0;
            let [push, pop] = [RANGE_PUSH, RANGE_POP].map(|it| FUNCTIONS[0][it].load(Relaxed));
            let push = mem::transmute::<
                *mut c_void,
                Option<unsafe extern "C" fn(*const c_char) -> c_int>,
            >(push);
            let pop = mem::transmute::<*mut c_void, Option<unsafe extern "C" fn() -> c_int>>(pop);
            Ok(push.zip(pop).filter(|_| is_on).map(|(push, pop)| Self { push, pop }))
        }
    }

    #[cold]
    pub(crate) fn range(&'static self, what: impl fmt::Display) -> Range {
        let text = CString::new(format!("allfold {what}")).unwrap_or_default();
        // SAFETY: the profiler copies the text.
        unsafe { (self.push)(text.as_ptr()) };
        Range(self)
    }
}

impl Drop for Range {
    fn drop(&mut self) {
        // SAFETY: it takes nothing.
        unsafe { (self.0.pop)() };
    }
}
