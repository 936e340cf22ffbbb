//! The settings: what each is, its value here, and where that came from.
//!
//! The environment comes first, then `ALLFOLD_CONF_FILE`, then NCCL's own files. They are read on
//! the caller's thread each time a communicator is made, and never written.
//!
//! ```
//! for entry in allfold::settings::Settings::load()?.entries() {
//!     println!("{} = {:?} ({})", entry.setting.name, entry.value, entry.source);
//! }
//! # Ok::<(), allfold::Error>(())
//! ```

mod file;
mod size;
mod table;
#[cfg(test)]
mod tests;
mod value;

use std::{
    env,
    ffi::{OsStr, OsString},
    fmt,
    io::ErrorKind::NotFound,
    path::{Path, PathBuf},
};

pub use size::parse_size;
pub(crate) use table::Values;
pub use table::{Setting, TABLE};

use crate::{Error, Result};

/// Where a value came from.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Source {
    /// It is not set.
    Default,
    /// The process's environment.
    Environment,
    /// A file, and the line in it.
    File(PathBuf, usize),
}

impl fmt::Display for Source {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Default => f.write_str("default"),
            Self::Environment => f.write_str("environment"),
            Self::File(path, line) => write!(f, "{}:{line}", path.display()),
        }
    }
}

/// One setting as this process has it.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Entry {
    /// Its row in the [`TABLE`].
    pub setting: &'static Setting,
    /// The value as it was typed, without quotes. A secret's is hidden.
    pub value: Option<String>,
    /// Where the value came from.
    pub source: Source,
}

impl Entry {
    /// The value, or else the default if that is one value which could be typed.
    pub fn effective(&self) -> Option<&str> {
        let default = self.setting.default.strip_prefix('`').and_then(|it| it.strip_suffix('`'));
        self.value.as_deref().or(default.filter(|it| !it.contains('`')))
    }
}

/// The settings as they were when they were loaded.
#[derive(Clone)]
pub struct Settings {
    entries: Vec<Entry>,
    warnings: Vec<String>,
    pub(crate) values: Values,
}

/// Whether `ALLFOLD_ENABLE` lets allfold stand in for NCCL. No other setting's value is looked at.
pub fn enabled() -> Result<bool> {
    let mut assignments = Assignments::gather(environment(), Path::new(SYSTEM_FILE))?;
    assignments.found.retain(|found| found.name == "ALLFOLD_ENABLE");
    Ok(assignments.resolve()?.values.enable.unwrap_or(true))
}

impl Settings {
    /// Reads the environment and the files. A bad `ALLFOLD_*` value is an error. A bad `NCCL_*`
    /// value, which NCCL would pass over, is one of the [`warnings`](Self::warnings).
    pub fn load() -> Result<Self> {
        Assignments::gather(environment(), Path::new(SYSTEM_FILE))?.resolve()
    }

    /// Every setting, in the order of the [`TABLE`].
    pub fn entries(&self) -> &[Entry] {
        &self.entries
    }

    /// What was passed over: misspelt names, and values and lines that could not be read.
    pub fn warnings(&self) -> &[String] {
        &self.warnings
    }
}

impl fmt::Debug for Settings {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let set = self.entries.iter().filter_map(|it| Some((it.setting.name, it.value.as_ref()?)));
        f.debug_map().entries(set).finish()
    }
}

const SYSTEM_FILE: &str = "/etc/nccl.conf";

fn environment() -> impl Iterator<Item = (String, OsString)> {
    env::vars_os().filter_map(|(name, value)| Some((name.into_string().ok()?, value)))
}

struct Assignment {
    name: String,
    value: OsString,
    source: Source,
    /// Whether it is in allfold's own file, where every name is meant for us.
    ours: bool,
}

/// Every `NAME=value` that was found, the strongest first.
#[derive(Default)]
struct Assignments {
    found: Vec<Assignment>,
    warnings: Vec<String>,
}

impl Assignments {
    fn gather(
        environment: impl Iterator<Item = (String, OsString)>,
        system: &Path,
    ) -> Result<Self> {
        let mut all = Self::default();
        environment.for_each(|(name, value)| all.add(name, &value, Source::Environment, false));
        let path = |name: &str| all.get(name).map(|found| PathBuf::from(&found.value));
        let home = path("HOME");
        // No shell has expanded a `~` that was quoted, or set by a container's manifest.
        let expand = |path: PathBuf| match (path.strip_prefix("~"), &home) {
            (Ok(rest), Some(home)) => home.join(rest),
            _ => path,
        };
        let ours = path("ALLFOLD_CONF_FILE").map(expand);
        let nccl = path("NCCL_CONF_FILE").map(expand);
        if let Some(path) = ours {
            let text = file::read(&path).map_err(|error| {
                let path = path.display();
                Error::InvalidArgument(format!("ALLFOLD_CONF_FILE: cannot read {path}: {error}"))
            })?;
            all.add_file(&path, &text, true)?;
        }
        let users = nccl.or(home.map(|home| home.join(".nccl.conf")));
        for path in users.as_deref().into_iter().chain([system]) {
            match file::read(path) {
                Ok(text) => all.add_file(path, &text, false)?,
                Err(error) if error.kind() == NotFound => {}
                Err(error) => all.warnings.push(format!("cannot read {}: {error}", path.display())),
            }
        }
        Ok(all)
    }

    fn add_file(&mut self, path: &Path, text: &file::Text, ours: bool) -> Result<()> {
        let start = self.found.len();
        for line in text.lines() {
            let source = Source::File(path.into(), line.number);
            match line.assignment {
                Some((name, _)) if name.ends_with("_CONF_FILE") => {
                    self.warnings.push(format!("{name} ({source}) is ignored in a file"));
                }
                Some((name, value)) if text.is_garbled(&name) || text.is_garbled(value) => {
                    let problem = format!("{name} ({source}) is not valid text: save it as UTF-8");
                    if ours || name.starts_with("ALLFOLD_") {
                        return Err(Error::InvalidArgument(problem));
                    }
                    self.warnings.push(format!("{problem}; it is ignored"));
                }
                Some((name, value)) => self.add(name, value.as_ref(), source, ours),
                None if ours => {
                    return Err(Error::InvalidArgument(format!(
                        "ALLFOLD_CONF_FILE: {source} is not a NAME=value line"
                    )));
                }
                None => {}
            }
        }
        // In our file the last line for a name wins, as in a shell. In NCCL's the first does.
        if ours {
            self.found[start..].reverse();
        }
        Ok(())
    }

    /// An empty value is no value: it is what `NAME=$UNSET` leaves.
    fn add(&mut self, name: String, value: &OsStr, source: Source, ours: bool) {
        let value = value::unquote(value).to_owned();
        if !value.is_empty() {
            self.found.push(Assignment { name, value, source, ours });
        }
    }

    fn get(&self, name: &str) -> Option<&Assignment> {
        self.found.iter().find(|found| found.name == name)
    }

    fn resolve(self) -> Result<Settings> {
        let (mut values, mut entries, mut warnings) = (Values::default(), vec![], vec![]);
        for setting in TABLE {
            let mut entry = Entry { setting, value: None, source: Source::Default };
            if let Some(Assignment { name, value, source, .. }) = self.get(setting.name) {
                if setting.apply(&mut values, value).is_some() {
                    let shown =
                        if name == "ALLFOLD_SECRET" { "(hidden)".as_ref() } else { &**value };
                    (entry.value, entry.source) =
                        (Some(shown.display().to_string()), source.clone());
                } else {
                    let problem =
                        format!("{name} is {value:?} ({source}): use {}", setting.choices);
                    if name.starts_with("ALLFOLD_") {
                        return Err(Error::InvalidArgument(problem));
                    }
                    warnings.push(format!("{problem}; it is ignored"));
                }
            }
            entries.push(entry);
        }
        let strongest =
            |found: &&Assignment| self.get(&found.name).is_some_and(|it| it.source == found.source);
        warnings.extend(self.found.iter().filter(strongest).filter_map(misspelling));
        warnings.extend(self.warnings);
        Ok(Settings { entries, warnings, values })
    }
}

/// NCCL has hundreds of settings that mean nothing here, so its names pass in silence.
fn misspelling(Assignment { name, source, ours, .. }: &Assignment) -> Option<String> {
    let is_for_the_build = name == "ALLFOLD_KERNEL_IMAGES";
    if name.starts_with("NCCL_") || is_for_the_build || TABLE.iter().any(|it| it.name == name) {
        return None;
    }
    let upper = name.to_ascii_uppercase();
    let prefix = upper.split('_').next().unwrap_or_default();
    if !ours && strsim::osa_distance(prefix, "ALLFOLD") > 1 {
        return None;
    }
    // What follows the prefix tells more: `ALLFOLD_DEBUG` is nearest to `NCCL_DEBUG`.
    let stem = |name: &str| name.split_once('_').map_or(name, |(_, stem)| stem).to_owned();
    let distance = |it: &&Setting| strsim::osa_distance(&stem(&upper), &stem(it.name));
    let nearest = TABLE.iter().min_by_key(distance)?.name;
    Some(format!("{name} ({source}) is not a setting, and is ignored; did you mean {nearest}?"))
}
