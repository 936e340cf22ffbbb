//! The vocabulary in which algorithms write their steps.

use allfold_fold::{Form, Output};

use super::hierarchy::Group;
use crate::schedule::Scratch;
use crate::{
    Action, Algorithm, Limits, Operand, Place, Plan, Request, Span, Step, Topology, Track,
};

/// The most peers that one step sends to or folds from, within what a GPU's step can hold.
pub(super) const WIDEST_STEP: usize = 128;

/// A plan in the making. New steps get the current `stage` and `span`.
pub(super) struct Builder<'a> {
    pub request: Request,
    pub rank: u32,
    pub topology: &'a Topology,
    pub stage: u32,
    pub span: Span,
    pub plan: Plan,
}

impl<'a> Builder<'a> {
    pub(super) fn new(
        algorithm: Algorithm,
        request: Request,
        rank: u32,
        topology: &'a Topology,
        limits: Limits,
    ) -> Self {
        let plan = Plan {
            algorithm,
            root: request.root,
            steps: Vec::new(),
            hops: 1,
            pipelined: true,
            zero_copy_in_place: true,
            widens: request.premultiplied,
            maps_partials: true,
            scratch: None,
            shares: 1,
            volume: 1,
            limits,
            plain_bytes: None,
        };
        Self { request, rank, topology, stage: 0, span: Span::WHOLE, plan }
    }

    /// The other ranks, starting after this one, so that all do not turn to the same peer at once.
    pub(super) fn others(&self) -> impl DoubleEndedIterator<Item = u32> + use<> {
        let (rank, ranks) = (self.rank, self.topology.ranks());
        (1..ranks).map(move |distance| (rank + distance) % ranks)
    }

    /// Says that partial results are kept in scratch and sent.
    pub(super) fn keep_partials(&mut self) {
        self.plan.scratch = Some(Scratch { from: 0, shares: 1, rounds: None });
        self.plan.widens = true;
    }

    /// The same, where the partial results that are sent are those of this many cells.
    pub(super) fn keep_partials_of(&mut self, cells: usize) {
        self.keep_partials();
        self.plan.maps_partials =
            self.request.premultiplied || cells != self.topology.domains().len();
    }

    /// Says that any scratch holds only this one of `shares` equal parts, of this many rounds.
    pub(super) fn narrow_scratch(&mut self, share: Span, shares: u32, rounds: u32) {
        if let Some(scratch) = &mut self.plan.scratch {
            *scratch = Scratch { from: share.from, shares, rounds: Some(rounds) };
        }
    }

    pub(super) fn copy(&mut self, source: Place, destinations: impl IntoIterator<Item = Place>) {
        self.push(vec![source.into()], Action::Copy, destinations);
    }

    pub(super) fn fold(
        &mut self,
        sources: Vec<Operand>,
        output: Output,
        destinations: impl IntoIterator<Item = Place>,
    ) {
        self.push(sources, Action::Fold(output), destinations);
    }

    /// Sends what this rank holds for `group`, from this block of the input or scratch, to be
    /// folded.
    pub(super) fn contribute(
        &mut self,
        group: &Group,
        block: u32,
        peers: impl IntoIterator<Item = u32>,
    ) {
        let own = self.contribution(group, self.rank, block);
        let converts = self.request.premultiplied && own.form == Form::Input;
        let action = if converts { Action::Fold(Output::Partial) } else { Action::Copy };
        self.push(vec![own], action, peers.into_iter().map(|peer| Place::Peer(peer, Track::Up)));
    }

    /// The fold's source for what `holder` holds for `group`: the other end of
    /// [`Self::contribute`].
    pub(super) fn contribution(&self, group: &Group, holder: u32, block: u32) -> Operand {
        let alone = group.members.len() == 1;
        let (place, raw) = match holder == self.rank {
            true => (if alone { Place::Input(block) } else { Place::Scratch }, alone),
            false => (Place::Peer(holder, Track::Up), alone && !self.request.premultiplied),
        };
        Operand { place, form: if raw { Form::Input } else { Form::Partial }, level: group.level }
    }

    fn push(
        &mut self,
        sources: Vec<Operand>,
        action: Action,
        destinations: impl IntoIterator<Item = Place>,
    ) {
        let destinations: Vec<_> = destinations.into_iter().collect();
        // A message can be read only once.
        let repeats = sources.iter().all(|source| source.place.peer().is_none());
        for destinations in destinations.chunks(if repeats { WIDEST_STEP } else { usize::MAX }) {
            self.plan.steps.push(Step {
                sources: sources.clone(),
                destinations: destinations.to_vec(),
                action,
                span: self.span,
                stage: self.stage,
            });
        }
    }

    pub(super) fn finish(self) -> Plan {
        let plan = self.plan;
        let plain = !self.request.kind.is_uneven()
            && !plan.widens
            && plan.steps.iter().all(|step| step.is_plain(self.topology.ranks()));
        let chunk = plan.widest_chunk([1, 1], plan.limits.align_bytes);
        Plan { plain_bytes: plain.then_some(chunk), ..plan }
    }
}

/// The destinations for handing a result on to `peers`.
pub(super) fn down(peers: impl IntoIterator<Item = u32>) -> impl Iterator<Item = Place> {
    peers.into_iter().map(|peer| Place::Peer(peer, Track::Down))
}
