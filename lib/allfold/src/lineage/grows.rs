//! A communicator's account of its grows and their ids.

use std::sync::Mutex;

use allfold_os::lock;

use crate::{Error, Result, UniqueId};

#[derive(Default)]
pub(crate) struct Grows(Mutex<Account>);

#[derive(Default)]
struct Account {
    /// The id that this rank has made for the next grow.
    offered: Option<UniqueId>,
    /// The ids that are known to serve no more.
    spent: Vec<UniqueId>,
    begun: u64,
}

impl Grows {
    pub(crate) fn offer(&self, id: &UniqueId) {
        let account = &mut *lock(&self.0);
        account
            .spent
            .extend(account.offered.replace(id.clone()).inspect(|earlier| earlier.0.withdraw()));
    }

    pub(crate) fn spend(&self, id: &UniqueId) {
        lock(&self.0).spent.push(id.clone());
    }

    /// Gives a new grow's number, and says whether this rank made its id.
    pub(crate) fn begin(&self, id: Option<&UniqueId>) -> Result<(u64, bool)> {
        let account = &mut *lock(&self.0);
        let is_it = |other: &UniqueId| id.is_some_and(|id| id.0 == other.0);
        if account.spent.iter().any(is_it) {
            let text = "grow: this id has been used or replaced; make a new one for each grow";
            return Err(Error::InvalidArgument(text.into()));
        }
        account.begun += 1;
        Ok((account.begun, account.offered.take_if(|it| is_it(it)).is_some()))
    }
}

impl Drop for Grows {
    fn drop(&mut self) {
        lock(&self.0).offered.as_ref().inspect(|unused| unused.0.withdraw());
    }
}
