use super::{
    Status,
    model::FindingKind::{self, Deadlock, Hang, Stall, Stopped},
};
use crate::report::{Call, Place, Progress, Report, Scope, Slow, Survey, Waiting};

/// A communicator of these processes, each of which has finished 100 calls and been idle since.
fn survey(id: u64, processes: &[u64]) -> Survey {
    let place = |&process: &u64| Place {
        host: "a".into(),
        pid: 1 + process as u32,
        process,
        is_gone: false,
    };
    let progress = vec![Progress { started: 100, finished: 100, ..Progress::default() }];
    let report =
        |rank| Report { rank, idle_seconds: 9.0, progress: progress.clone(), ..Report::default() };
    Survey {
        communicator: id,
        places: processes.iter().map(place).collect(),
        reports: (0..processes.len() as u32).map(report).collect(),
    }
}

fn waiting(mut survey: Survey, scope: Scope, waits: &[(usize, u32)]) -> Survey {
    for &(rank, peer) in waits {
        let report = &mut survey.reports[rank];
        report.waits.push(Waiting {
            call: Call { number: 100, scope, ..Call::default() },
            peer,
            seconds: 9.0,
        });
        report.progress[0].started += u32::from(scope.is_collective());
    }
    survey
}

/// Each finding's kind, and the communicators and ranks that it blames.
fn findings(surveys: Vec<Survey>) -> Vec<(FindingKind, Vec<(u64, u32)>)> {
    let seats = |it: &super::Finding| {
        it.ranks.iter().map(|it| (it.communicator.parse().unwrap(), it.rank)).collect()
    };
    Status::new(surveys).findings.iter().map(|it| (it.kind, seats(it))).collect()
}

#[test]
fn a_hang_is_followed_across_communicators_to_its_root() {
    // Ranks of one collective wait for each other too, which is no deadlock.
    let first = waiting(survey(1, &[0, 1, 2]), Scope::EveryRank, &[(0, 1), (1, 0)]);
    let mut second = waiting(survey(2, &[2, 3, 4]), Scope::SomeRanks, &[(0, 1), (1, 2)]);
    assert_eq!(findings(vec![first.clone(), second.clone()]), [(Hang, vec![(2, 2)])]);
    second.reports.pop();
    let screen = Status::new(vec![first, second]).to_string();
    assert!(
        screen.contains("Hang: rank 2 (host a, process 5) is stopped; ranks 0-1 have waited 9.0 s"),
        "{screen}"
    );
    assert!(screen.contains("and 2 more wait"), "{screen}");
}

#[test]
fn only_a_cycle_of_calls_that_nobody_answers_is_a_deadlock() {
    let crossed = vec![
        waiting(survey(1, &[0, 1, 2]), Scope::EveryRank, &[(0, 1), (2, 0)]),
        waiting(survey(2, &[0, 1]), Scope::EveryRank, &[(1, 0)]),
    ];
    assert_eq!(findings(crossed), [(Deadlock, vec![(1, 0), (2, 1)])]);
    let receives = waiting(survey(1, &[0, 1]), Scope::Receive, &[(0, 1), (1, 0)]);
    assert_eq!(findings(vec![receives.clone()]), [(Deadlock, vec![(1, 0), (1, 1)])]);

    let matched =
        waiting(waiting(survey(1, &[0, 1]), Scope::Send, &[(0, 1)]), Scope::Receive, &[(1, 0)]);
    let all_in = waiting(survey(1, &[0, 1]), Scope::EveryRank, &[(0, 1), (1, 0)]);
    for link in [matched, all_in] {
        assert_eq!(findings(vec![link]), [(Stall, vec![(1, 0), (1, 1)])]);
    }
    // Receives that are posted while the ranks work on another communicator.
    let mut busy = survey(2, &[0, 1]);
    busy.reports.iter_mut().for_each(|report| report.idle_seconds = 0.0);
    assert_eq!(findings(vec![receives, busy]), []);
}

#[test]
fn a_stopped_rank_that_nobody_waits_for_is_named_too() {
    let mut idle = survey(1, &[0, 1, 2]);
    idle.reports.remove(1);
    assert_eq!(findings(vec![idle]), [(Stopped, vec![(1, 1)])]);
}

/// The straggler of a job whose ranks arrive this many milliseconds into each of `steps` steps.
fn straggler(
    ranks: usize,
    steps: u32,
    since: f32,
    arrival: impl Fn(usize, u32) -> u32,
) -> Option<u32> {
    let mut job = survey(1, &Vec::from_iter(0..ranks as u64));
    for (rank, report) in job.reports.iter_mut().enumerate() {
        let slow = (0..steps).map(|step| {
            let last = (0..ranks).map(|it| arrival(it, step)).max().unwrap();
            let seconds = (last - arrival(rank, step)) as f32 / 1e3 + 2e-4;
            // The numbers wrap on the way.
            Slow {
                number: step.wrapping_sub(2),
                seconds,
                seconds_ago: since + 0.2 * (steps - step) as f32,
            }
        });
        let slow = slow.filter(|it| it.seconds >= Slow::FROM_SECONDS).collect();
        report.progress[0] =
            Progress { known_from: u32::MAX - 1, slow, ..report.progress[0].clone() };
    }
    Status::new(vec![job]).communicators[0].straggler
}

fn noise(rank: usize, step: u32) -> u32 {
    (((rank as u64 + 1) * 977 + u64::from(step) * 131).pow(3).wrapping_mul(0x9E37_79B9_7F4A_7C15)
        >> 40) as u32
}

#[test]
fn a_rank_that_is_late_again_and_again_is_the_straggler() {
    for ranks in [2, 3, 4, 8, 50] {
        let late = |rank| 100 * u32::from(rank == 1);
        assert_eq!(straggler(ranks, 3, 0.0, |rank, _| late(rank)), Some(1));
        assert_eq!(
            straggler(ranks, 60, 0.0, |rank, step| late(rank) + noise(rank, step) % 20),
            Some(1)
        );
        assert_eq!(
            straggler(ranks, 60, 0.0, |rank, step| late(rank) * u32::from(step % 5 == 0)
                + noise(rank, step) % 8),
            Some(1)
        );
        let checkpoint = |rank, step| 30_000 * u32::from((rank, step) == (0, 7));
        assert_eq!(
            straggler(ranks, 20, 0.0, |rank, step| late(rank) + checkpoint(rank, step)),
            Some(1)
        );
    }
}

#[test]
fn noise_one_delay_and_an_old_habit_make_no_straggler() {
    for ranks in [2, 3, 4, 8, 50] {
        assert_eq!(straggler(ranks, 90, 0.0, |rank, step| noise(rank, step) % 40), None);
        assert_eq!(
            straggler(ranks, 90, 0.0, |rank, step| 5000 * u32::from((rank, step) == (1, 88))),
            None
        );
        assert_eq!(
            straggler(ranks, 90, 0.0, |rank, step| 100 * u32::from(rank == step as usize % ranks)),
            None
        );
        assert_eq!(straggler(ranks, 20, 30.0, |rank, _| 100 * u32::from(rank == 1)), None);
    }
    // Ranks that share few cores, and always take them in one order.
    assert_eq!(straggler(50, 90, 0.0, |rank, _| rank as u32), None);
}

#[test]
fn names_stay_text_and_many_ranks_fit_one_screen() {
    let mut job = survey(1, &Vec::from_iter(0..200));
    job.reports[0].name = Some("a\"b\\\n\u{1b}[2J".into());
    let status = Status::new(vec![job]);
    let screen = status.to_string();
    assert!(
        screen.lines().count() < 8 && screen.contains("0-199") && !screen.contains('\u{1b}'),
        "{screen}"
    );
    assert!(status.prometheus().contains(r#"name="a\"b\\\n [2J"} 200"#));
}
