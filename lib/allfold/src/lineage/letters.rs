//! Notices about a communicator that is being made, kept until its join asks for them.

use std::{
    collections::HashMap,
    sync::{Arc, Condvar, Mutex},
    time::Duration,
};

use allfold_bootstrap::{Bootstrap, Topic};
use allfold_os::lock;
use serde::{Serialize, de::DeserializeOwned};

use crate::Result;

/// The latest letter of each sender under each ticket. A ticket names one split, shrink or grow.
pub(crate) struct Letters<T> {
    topic: Topic,
    shared: Arc<(Mutex<ByTicket<T>>, Condvar)>,
}

pub(crate) type BySender<T> = HashMap<u32, T>;
type ByTicket<T> = HashMap<u64, BySender<T>>;

impl<T: Serialize + DeserializeOwned + Send + 'static> Letters<T> {
    pub(super) fn listen(bootstrap: &Bootstrap, topic: Topic) -> Self {
        let letters = Self { topic, shared: Arc::default() };
        let theirs = Arc::clone(&letters.shared);
        bootstrap.on_notice(topic, move |from, (ticket, letter): (u64, T)| {
            lock(&theirs.0).entry(ticket).or_default().insert(from, letter);
            theirs.1.notify_all();
        });
        letters
    }

    pub(crate) fn send(
        &self,
        bootstrap: &Bootstrap,
        ranks: &[u32],
        ticket: u64,
        letter: &T,
    ) -> Result<()> {
        Ok(ranks
            .iter()
            .try_for_each(|&rank| bootstrap.notify(rank, self.topic, &(ticket, letter)))?)
    }

    /// Shows `read` the ticket's letters until it makes something of them, or `patience` ends.
    pub(crate) fn read<R>(
        &self,
        ticket: u64,
        patience: Duration,
        mut read: impl FnMut(&mut BySender<T>) -> Option<R>,
    ) -> Option<R> {
        let ((letters, arrived), mut found) = (&*self.shared, None);
        drop(arrived.wait_timeout_while(lock(letters), patience, |letters| {
            found = letters.get_mut(&ticket).and_then(&mut read);
            found.is_none()
        }));
        found
    }

    pub(crate) fn discard(&self, ticket: u64) {
        lock(&self.shared.0).remove(&ticket);
    }
}
