//! Passing a unique id through whatever the ranks already share.

use std::io;

/// A key-value store that every rank can reach, such as etcd, Redis or a shared folder.
pub trait Store {
    /// Stores `value` under `key`.
    fn set(&self, key: &str, value: &[u8]) -> io::Result<()>;

    /// Waits until `key` has a value, and returns it.
    fn get(&self, key: &str) -> io::Result<Vec<u8>>;
}
