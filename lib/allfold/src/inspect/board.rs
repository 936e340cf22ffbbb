//! This process's side of its [board](allfold_inspect::board).
//!
//! A board that cannot be made or written only hides the process from `allfold status`. It is written
//! by background threads alone, on which a limit on files' sizes raises no signal.

use std::{
    collections::HashMap,
    sync::{Arc, Mutex},
};

use allfold_inspect::{
    board::{LINES, Line, NAME, Question, Seat},
    report::Survey,
};
use allfold_os::{Descriptor, PerProcess, lock};
use rustix::{
    fs::{MemfdFlags, Mode, fchmod, ftruncate, memfd_create},
    io::{pread, pwrite},
};

use crate::state::State;

static BOARD: PerProcess<Mutex<Board>> = PerProcess::new();

#[derive(Default)]
struct Board {
    /// There is one while there are members.
    file: Option<Descriptor>,
    /// Each one's line and state.
    members: HashMap<Seat, (Vec<u8>, Arc<State>)>,
    /// The latest, less the seats that have taken it up.
    question: Question,
    end: u64,
}

impl Board {
    fn append(&mut self, bytes: &[u8]) {
        self.end +=
            self.file.as_ref().and_then(|file| pwrite(file, bytes, self.end).ok()).unwrap_or(0)
                as u64;
    }

    /// Leaves only the members' lines.
    fn wipe(&mut self) {
        self.end = LINES;
        let lines: Vec<_> = self.members.values().map(|it| &it.0[..]).collect();
        self.append(&lines.concat());
        self.file.as_ref().map(|file| ftruncate(file, self.end));
    }

    fn new_question(&self) -> Option<Question> {
        let (file, mut serial) = (self.file.as_ref()?, [0; 8]);
        pread(file, &mut serial, 0)
            .ok()
            .filter(|_| u64::from_le_bytes(serial) != self.question.serial)?;
        let mut bytes = vec![0; LINES as usize];
        pread(file, &mut bytes[..], 0).ok().and_then(|_| Question::decode(&bytes))
    }
}

/// A rank's place on the board, for as long as this lives.
pub(crate) struct Posted(Seat);

impl Posted {
    pub(crate) fn new(state: &Arc<State>) -> Self {
        let seat = Seat { communicator: state.bootstrap().id(), rank: state.rank() };
        let board = &mut *lock(BOARD.get());
        let line = Line::Member(seat, state.size()).encode();
        board.members.insert(seat, (line.clone(), Arc::clone(state)));
        if board.file.is_some() {
            board.append(&line);
        } else {
            let file = Descriptor::open(|| memfd_create(NAME, MemfdFlags::CLOEXEC)).ok();
            board.file = file.inspect(|file| _ = fchmod(file, Mode::from(0o600)));
            board.wipe();
        }
        Self(seat)
    }

    /// The serial of a question that this rank is to answer, once.
    pub(crate) fn take_question(&self) -> Option<u64> {
        let board = &mut *lock(BOARD.get());
        if let Some(question) = board.new_question() {
            board.question = question;
            board.wipe();
        }
        let Question { serial, seats } = &mut board.question;
        seats.swap_remove(seats.iter().position(|&seat| seat == self.0)?);
        let serial = *serial;
        board.append(&Line::Taken(serial, self.0.communicator).encode());
        Some(serial)
    }

    /// Looks at the process's ranks of other communicators, if this is its lowest rank of this one. None of
    /// them is dropped meanwhile.
    pub(crate) fn siblings<T>(&self, look: impl Fn(&State) -> Option<T>) -> Vec<T> {
        let members = &lock(BOARD.get()).members;
        let is_ours = |seat: &Seat| seat.communicator == self.0.communicator;
        if members.keys().any(|seat| is_ours(seat) && seat.rank < self.0.rank) {
            return Vec::new();
        }
        members
            .iter()
            .filter(|(seat, _)| !is_ours(seat))
            .filter_map(|(_, it)| look(&it.1))
            .collect()
    }

    pub(crate) fn answer(&self, serial: u64, survey: Survey, others: Vec<Survey>) {
        let line = Line::Answer(serial, survey, others).encode();
        let board = &mut *lock(BOARD.get());
        if board.question.serial == serial {
            board.append(&line);
        }
    }
}

impl Drop for Posted {
    fn drop(&mut self) {
        let board = &mut *lock(BOARD.get());
        board.members.remove(&self.0);
        if board.members.is_empty() { *board = Board::default() } else { board.wipe() }
    }
}
