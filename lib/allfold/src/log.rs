//! Where allfold's `tracing` events go when the host program has no subscriber of its own.
//!
//! Warnings from allfold's own threads reach standard error through a subscriber that is only their
//! default, which the threads that they start inherit. It becomes the global one only if a setting
//! asks for a log and the place is free. A line is one `write` under no lock, so a fork cannot
//! leave the log blocked.

use std::{
    ffi::OsStr,
    fmt::{self, Write as _},
    fs::File,
    os::unix::ffi::OsStrExt,
    process,
    sync::{
        OnceLock,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
};

use allfold_os::above_standard_streams;
use tracing::{
    Dispatch, Event, Level, Metadata, Subscriber, dispatcher,
    field::{Field, Visit},
    level_filters::LevelFilter,
    span::{Attributes, Id, Record},
    subscriber::NoSubscriber,
};

use crate::{VERSION, settings::Settings};

static PRINTER: OnceLock<Dispatch> = OnceLock::new();

/// Loads the settings. The first time, it also sets the log up as they say.
pub(crate) fn load_settings() -> crate::Result<Settings> {
    static WARNED: AtomicBool = AtomicBool::new(false);
    let settings = Settings::load()?;
    PRINTER.get_or_init(|| start(&settings));
    if !settings.warnings().is_empty() && !WARNED.swap(true, Relaxed) {
        scoped(|| settings.warnings().iter().for_each(|warning| tracing::warn!("{warning}")));
    }
    Ok(settings)
}

/// Runs `work` with our subscriber, unless the host program has one.
pub(crate) fn scoped<T>(work: impl FnOnce() -> T) -> T {
    match PRINTER.get() {
        Some(printer) if dispatcher::get_default(Dispatch::is::<NoSubscriber>) => {
            dispatcher::with_default(printer, work)
        }
        _ => work(),
    }
}

/// Prints to standard error, and to the log's file, whatever the level and the subscriber.
pub(crate) fn print_always(level: Level, text: &str) {
    let printer = PRINTER.get().and_then(Dispatch::downcast_ref::<Printer>);
    if let Some(file) = printer.and_then(|printer| printer.file.as_ref()) {
        print(Some(file), level, text);
    }
    print(None, level, text);
}

fn start(settings: &Settings) -> Dispatch {
    let values = &settings.values;
    let asked = values.log.or(values.nccl_debug);
    let file = values.log_file.as_deref().filter(|_| asked.is_some()).and_then(open);
    if values.nccl_debug.is_some() || asked >= Some(LevelFilter::INFO) {
        print(file.as_ref(), Level::INFO, &format!("allfold {VERSION} is in use"));
    }
    let printer = Dispatch::new(Printer { level: asked.unwrap_or(LevelFilter::WARN), file });
    if asked > Some(LevelFilter::WARN) {
        // An error means that the host program has a subscriber, which then gets our events.
        let _ = dispatcher::set_global_default(printer.clone());
    }
    printer
}

fn open(pattern: &OsStr) -> Option<File> {
    let (mut path, mut rest) = (Vec::new(), pattern.as_bytes());
    while let [byte, after @ ..] = rest {
        let (part, after) = match (byte, after) {
            (b'%', [b'p', after @ ..]) => (process::id().to_string().into_bytes(), after),
            (b'%', [b'h', after @ ..]) => (host().into_bytes(), after),
            (b'%', [b'%', after @ ..]) | (_, after) => (vec![*byte], after),
        };
        path.extend(part);
        rest = after;
    }
    let path = OsStr::from_bytes(&path);
    let file = above_standard_streams(|| File::options().create(true).append(true).open(path));
    let complain = |error: &_| {
        print(None, Level::WARN, &format!("NCCL_DEBUG_FILE: {}: {error}", path.display()))
    };
    file.inspect_err(complain).ok()
}

fn host() -> String {
    rustix::system::uname().nodename().to_string_lossy().into_owned()
}

fn print(file: Option<&File>, level: Level, text: &str) {
    let line = format!("{}:{} allfold {level} {text}\n", host(), process::id());
    // A log that cannot be written is no reason to fail a call.
    let _ = rustix::io::retry_on_intr(|| match file {
        Some(file) => rustix::io::write(file, line.as_bytes()),
        None => rustix::io::write(std::io::stderr(), line.as_bytes()),
    });
}

struct Printer {
    level: LevelFilter,
    file: Option<File>,
}

impl Subscriber for Printer {
    fn enabled(&self, metadata: &Metadata<'_>) -> bool {
        metadata.is_event()
            && *metadata.level() <= self.level
            && metadata.target().starts_with("allfold")
    }

    fn max_level_hint(&self) -> Option<LevelFilter> {
        Some(self.level)
    }

    fn event(&self, event: &Event<'_>) {
        let mut text = Text(String::new());
        event.record(&mut text);
        print(self.file.as_ref(), *event.metadata().level(), text.0.trim_start());
    }

    // Spans are never enabled.
    fn new_span(&self, _: &Attributes<'_>) -> Id {
        Id::from_u64(1)
    }
    fn record(&self, _: &Id, _: &Record<'_>) {}
    fn record_follows_from(&self, _: &Id, _: &Id) {}
    fn enter(&self, _: &Id) {}
    fn exit(&self, _: &Id) {}
}

struct Text(String);

impl Visit for Text {
    fn record_debug(&mut self, field: &Field, value: &dyn fmt::Debug) {
        // Writing to a `String` cannot fail.
        let _ = match field.name() {
            "message" => write!(self.0, " {value:?}"),
            name => write!(self.0, " {name}={value:?}"),
        };
    }
}
