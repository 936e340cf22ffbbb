//! A folder as the store that a job's ranks and its test share.

use std::{
    fs, io,
    path::PathBuf,
    thread,
    time::{Duration, Instant},
};

use allfold::Store;

pub(super) const PATIENCE: Duration = Duration::from_secs(120);

pub(crate) struct Folder(pub(crate) PathBuf);

impl Folder {
    pub(crate) fn put(&self, key: &str, value: &[u8]) {
        self.set(key, value).unwrap();
    }

    pub(crate) fn peek(&self, key: &str) -> Option<String> {
        fs::read_to_string(self.0.join(key)).ok()
    }

    pub(crate) fn text(&self, key: &str) -> String {
        String::from_utf8(self.get(key).unwrap()).unwrap()
    }
}

impl Store for Folder {
    fn set(&self, key: &str, value: &[u8]) -> io::Result<()> {
        let draft = self.0.join(format!("{key}.draft"));
        fs::write(&draft, value)?;
        fs::rename(draft, self.0.join(key))
    }

    fn get(&self, key: &str) -> io::Result<Vec<u8>> {
        let start = Instant::now();
        loop {
            match fs::read(self.0.join(key)) {
                Err(_) if start.elapsed() < PATIENCE => thread::sleep(Duration::from_millis(2)),
                outcome => return outcome,
            }
        }
    }
}
