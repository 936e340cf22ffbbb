//! Runs a closure as every rank of a job.
//!
//! A rank's process is this test program again, running only the test that started it. There
//! [`Program::new`] runs the closure and exits, so a test makes its program before anything else.

mod call;
mod folder;
mod launch;

use std::{process, thread};

use allfold::{Builder, Communicator, Error};

pub use self::{
    folder::Folder,
    launch::{Job, Launch, Placement, Reported},
};
use crate::{
    now,
    process::{FINISHED, current_test},
    role,
};

/// What a rank's closure is given.
pub struct Rank {
    /// This rank's number.
    pub rank: usize,
    /// The number of ranks.
    pub size: usize,
    /// What the test passed to [`Program::launch`].
    pub argument: String,
    /// What the ranks and the test share.
    pub folder: Folder,
}

impl Rank {
    /// Joins the job, which must succeed.
    pub fn join(&self) -> Communicator {
        self.try_join(Communicator::builder()).unwrap()
    }

    /// Joins the job with these options.
    pub fn try_join(&self, builder: Builder) -> allfold::Result<Communicator> {
        // A rank that joins through a store would wait for a dead rank 0's successor.
        if self.rank == 0 {
            self.folder.put("id", &allfold::raw::fresh_id()?.to_bytes());
        }
        let id = allfold::Store::get(&self.folder, "id").unwrap();
        builder.join(&allfold::UniqueId::from_bytes(&id)?, self.rank, self.size)
    }

    /// Leaves a note that the test and the other ranks can wait for.
    pub fn report(&self, key: &str, text: impl ToString) {
        self.folder.put(&format!("{key}-{}", self.rank), text.to_string().as_bytes());
    }

    /// Waits for a [report](Self::report) of `rank`.
    pub fn wait_for(&self, key: &str, rank: usize) -> String {
        self.folder.text(&format!("{key}-{rank}"))
    }

    /// Waits for all ranks without the library. A fault on one rank can fail another's earlier call
    /// that is still under way, so ranks meet before a test causes one.
    pub fn meet(&self, key: &str) {
        self.report(key, "");
        (0..self.size).for_each(|rank| _ = self.wait_for(key, rank));
    }

    /// Reports the time for [`Job::time`].
    pub fn report_time(&self, key: &str) {
        self.report(key, now().as_micros());
    }

    /// Reports an error for [`Job::error`].
    pub fn report_error(&self, error: &Error) {
        let (time, kind, rank) = (now().as_micros(), error.kind(), error.rank());
        self.report("error", format!("{time}\n{kind:?}\n{rank:?}\n{error}"));
    }

    /// Stays until the test ends the process.
    pub fn linger(&self) -> ! {
        loop {
            thread::park();
        }
    }
}

/// The closure that a test's ranks run.
pub struct Program {
    test: String,
}

impl Program {
    /// In the test's process, returns. In a rank's process, runs `body` and exits.
    pub fn new(body: impl Fn(&Rank) + Sync) -> Self {
        let Some(identity) = role() else {
            return Self { test: current_test() };
        };
        let [ranks, size, folder, argument] = identity.splitn(4, '\n').collect::<Vec<_>>()[..]
        else {
            panic!("the role of this process is {identity:?}");
        };
        // A rank that fails must not leave the other threads of its process waiting.
        let print = std::panic::take_hook();
        std::panic::set_hook(Box::new(move |panic| {
            print(panic);
            process::exit(101)
        }));
        thread::scope(|scope| {
            for rank in ranks.split(',') {
                let (rank, size) = (rank.parse().unwrap(), size.parse().unwrap());
                let rank =
                    Rank { rank, size, argument: argument.into(), folder: Folder(folder.into()) };
                let body = &body;
                scope.spawn(move || body(&rank));
            }
        });
        eprintln!("{FINISHED}");
        process::exit(0)
    }

    /// Prepares a job of `size` ranks, each of which is given `argument`.
    pub fn launch(&self, placement: Placement, size: usize, argument: impl ToString) -> Launch {
        Launch::new(&self.test, placement, size, argument.to_string())
    }

    /// Runs one process, for a closure that makes its own ranks, once on each transport.
    pub fn run_alone(&self) {
        Placement::each_transport().for_each(|placement| self.launch(placement, 1, "").run());
    }
}
