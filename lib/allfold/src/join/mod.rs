//! Making a communicator: from an id, a launcher or a store, or from another's ranks.

mod attempt;
mod constructors;
mod growth;
mod launched;
mod pending;
mod recovery;
mod set_up;
mod split;
mod store;
mod subset;

pub use self::{
    launched::join_job,
    pending::{Pending, recover},
    store::{Store, join_through_store},
};
