//! Having one rank of each communicator survey it, and others if that one does not.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs::TryLockError,
    thread,
    time::{Duration, Instant, SystemTime},
};

use allfold_inspect::{
    board::{Line, Question, Seat},
    report::{Place, Survey},
};

use super::boards::Board;

const POLL: Duration = Duration::from_millis(5);
/// How long another command may keep the boards locked. It may have been stopped.
const LOCK: Duration = Duration::from_secs(2);
/// When further processes are asked, if the first has not taken the question up.
const ASK_OTHERS: Duration = Duration::from_millis(400);
const OTHERS: usize = 4;
/// When a communicator is given up: if no process has taken its question up, and if one has.
const UNTAKEN: Duration = Duration::from_millis(800);
const UNANSWERED: Duration = Duration::from_secs(10);

/// A communicator that has ranks on this machine.
#[derive(Default)]
struct Subject {
    size: u32,
    /// Its ranks here, each with the index of its board.
    members: Vec<(u32, usize)>,
    /// How many of them have been asked.
    asked: usize,
    /// The board that has taken the question up.
    taker: Option<usize>,
    answer: Option<Survey>,
}

pub(super) fn survey(boards: Vec<Board>) -> Vec<Survey> {
    let start = Instant::now();
    for board in &boards {
        while matches!(board.file.try_lock(), Err(TryLockError::WouldBlock))
            && start.elapsed() < LOCK
        {
            thread::sleep(POLL);
        }
    }
    let mut subjects = BTreeMap::<u64, Subject>::new();
    for (index, board) in boards.iter().enumerate() {
        for line in board.lines() {
            if let Line::Member(Seat { communicator, rank }, size) = line {
                let subject = subjects.entry(communicator).or_default();
                subject.size = size;
                subject.members.push((rank, index));
            }
        }
    }
    subjects
        .values_mut()
        .for_each(|it| it.members.sort_by_key(|&(rank, at)| (boards[at].is_stopped, rank)));

    let mut asking =
        Asking { boards: &boards, subjects, serials: BTreeMap::new(), heard: BTreeMap::new() };
    asking.run();
    let Asking { subjects, mut heard, serials, .. } = asking;
    // An empty question has the process drop its answers.
    serials
        .keys()
        .for_each(|&at| boards[at].ask(&Question { serial: new_serial(), seats: Vec::new() }));

    let mut surveys = Vec::new();
    for (id, subject) in subjects {
        let hearsay = heard.remove(&id);
        surveys.extend(match subject.answer {
            Some(answer) => Some(answer),
            None => silent(id, &subject, &boards, hearsay),
        });
    }
    surveys.extend(heard.into_values());
    surveys
}

fn new_serial() -> u64 {
    let now = SystemTime::now().duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default();
    now.as_nanos() as u64 ^ u64::from(std::process::id()) << 40
}

/// What is known of a communicator that has not answered. `None` if it has ended meanwhile.
fn silent(id: u64, subject: &Subject, boards: &[Board], hearsay: Option<Survey>) -> Option<Survey> {
    let mut survey = hearsay.unwrap_or_else(|| Survey::blank(id, subject.size));
    let host = nix::sys::utsname::uname().ok()?.nodename().to_string_lossy().into_owned();
    let remaining = subject
        .members
        .iter()
        .filter(|&&(rank, at)| is_member(&boards[at], Seat { communicator: id, rank }));
    let remaining: Vec<_> = remaining.collect();
    for &&(rank, at) in &remaining {
        if let Some(place) = survey.places.get_mut(rank as usize).filter(|it| it.pid == 0) {
            let pid = boards[at].pid;
            *place = Place { host: host.clone(), pid, process: pid.into(), is_gone: false };
        }
    }
    (!remaining.is_empty()).then_some(survey)
}

fn is_member(board: &Board, seat: Seat) -> bool {
    super::boards::is_alive(board.pid)
        && board.lines().iter().any(|line| matches!(line, Line::Member(it, ..) if *it == seat))
}

struct Asking<'a> {
    boards: &'a [Board],
    subjects: BTreeMap<u64, Subject>,
    /// The serial of the latest question on each board that has had one.
    serials: BTreeMap<usize, u64>,
    /// Communicators that were seen through the ranks of others.
    heard: BTreeMap<u64, Survey>,
}

impl Asking<'_> {
    fn run(&mut self) {
        let (start, mut round) = (Instant::now(), Instant::now());
        self.ask(1);
        while start.elapsed() < UNANSWERED {
            thread::sleep(POLL);
            self.read();
            let open = || self.subjects.values().filter(|it| it.answer.is_none());
            let can_ask =
                |it: &Subject| it.taker.is_none() && it.asked < it.members.len().min(1 + OTHERS);
            let is_awaited = |it: &Subject| match it.taker {
                Some(at) => super::boards::is_alive(self.boards[at].pid),
                None => {
                    round.elapsed() < UNTAKEN
                        && it.members.iter().any(|&(_, at)| !self.boards[at].is_stopped)
                }
            };
            if !open().any(is_awaited) && !open().any(can_ask) {
                return;
            }
            if (round.elapsed() >= ASK_OTHERS || !open().any(is_awaited))
                && open().any(can_ask)
                && self.ask(OTHERS)
            {
                round = Instant::now();
            }
        }
    }

    /// Asks up to `more` further ranks of each subject that has no taker. True if there was one.
    fn ask(&mut self, more: usize) -> bool {
        // A new question would wipe out a board's survey that is under way.
        let under_way = self.subjects.values().filter(|it| it.answer.is_none());
        let busy: BTreeSet<_> = under_way.filter_map(|it| it.taker).collect();
        let mut questions = BTreeMap::<usize, Vec<Seat>>::new();
        for (&communicator, subject) in self.subjects.iter_mut().filter(|it| it.1.taker.is_none()) {
            for &(rank, at) in subject.members.iter().skip(subject.asked).take(more) {
                let seats = questions.entry(at).or_default();
                if busy.contains(&at) || seats.len() == Question::MOST_SEATS {
                    break;
                }
                seats.push(Seat { communicator, rank });
                subject.asked += 1;
            }
        }
        questions.retain(|_, seats| !seats.is_empty());
        for (&at, seats) in &questions {
            let serial = new_serial();
            self.serials.insert(at, serial);
            self.boards[at].ask(&Question { serial, seats: seats.clone() });
        }
        !questions.is_empty()
    }

    fn read(&mut self) {
        let open = self.subjects.values().filter(|it| it.answer.is_none());
        let asked: BTreeSet<_> =
            open.flat_map(|it| &it.members[..it.asked]).map(|it| it.1).collect();
        for at in asked {
            let serial = self.serials[&at];
            for line in self.boards[at].lines() {
                match line {
                    Line::Taken(it, id) if it == serial => {
                        self.subjects
                            .entry(id)
                            .and_modify(|subject| _ = subject.taker.get_or_insert(at));
                    }
                    Line::Answer(it, survey, others) if it == serial => {
                        if let Some(subject) = self
                            .subjects
                            .get_mut(&survey.communicator)
                            .filter(|it| it.answer.is_none())
                        {
                            subject.answer = Some(survey);
                            for other in others {
                                self.heard.entry(other.communicator).or_default().absorb(other);
                            }
                        }
                    }
                    _ => {}
                }
            }
        }
    }
}
