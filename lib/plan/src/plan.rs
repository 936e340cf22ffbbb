//! The steps that one rank takes in one round.
//!
//! A step reads its sources, copies or folds them, and writes every destination. With a peer as a
//! source it is a wait, and with a peer as a destination a put, so one form covers all fused steps.

use std::collections::HashSet;
use std::ops::Range;

use allfold_fold::{Form, Output};

use crate::schedule::Scratch;
use crate::{Algorithm, Limits};

/// A part of a round's chunk, in fractions of [`Span::ONE`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Span {
    /// Where the part starts.
    pub from: u32,
    /// Where the next part would start.
    pub to: u32,
}

impl Span {
    /// The end of the chunk.
    pub const ONE: u32 = 1 << 24;
    /// The whole chunk.
    pub const WHOLE: Self = Self { from: 0, to: Self::ONE };

    /// Part `index` of `parts` equal ones. Equal fractions give equal bounds, whatever `parts` is.
    pub(crate) fn share(index: usize, parts: usize) -> Self {
        let bound = |index: usize| (index as u64 * u64::from(Self::ONE) / parts as u64) as u32;
        Self { from: bound(index), to: bound(index + 1) }
    }

    pub(crate) fn fraction(self) -> f64 {
        f64::from(self.to - self.from) / f64::from(Self::ONE)
    }
}

/// The half of an algorithm that a message belongs to.
///
/// An executor may keep one queue of four messages per peer and ignore this, or one of two per
/// track.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Track {
    /// Towards the rank that combines or owns the data.
    Up,
    /// Away from it.
    Down,
}

/// Where a step reads or writes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Place {
    /// This block of the call's input.
    Input(u32),
    /// This block of the call's output. Each byte of it is written once.
    Output(u32),
    /// Partial results, private to this rank; see [`crate::Schedule::scratch_bytes`].
    Scratch,
    /// The next message from or to this rank.
    Peer(u32, Track),
}

impl Place {
    /// The rank at the other end, if this is a message.
    #[inline]
    pub const fn peer(self) -> Option<u32> {
        match self {
            Self::Peer(rank, _) => Some(rank),
            _ => None,
        }
    }
}

/// A source of a step.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Operand {
    /// Where it is.
    pub place: Place,
    /// Whether it holds the call's elements or partial results.
    pub form: Form,
    /// In a fold, it stands for an aligned block of `2^level` ranks.
    pub level: u8,
}

impl From<Place> for Operand {
    fn from(place: Place) -> Self {
        Self {
            place,
            form: if place == Place::Scratch { Form::Partial } else { Form::Input },
            level: 0,
        }
    }
}

/// What a step does with its sources.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Action {
    /// Copies the bytes of the one source, which in place may be a destination too.
    Copy,
    /// Folds the sources, which are in rank order.
    Fold(Output),
}

/// One copy or fold. A step with an empty span still sends and receives its messages.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Step {
    /// What is read. Every message among them is consumed.
    pub sources: Vec<Operand>,
    /// What is written: local places first, then peers.
    pub destinations: Vec<Place>,
    /// How the one becomes the other.
    pub action: Action,
    /// The part of the chunk that it covers.
    pub span: Span,
    /// Grows along the plan. A step needs only messages that earlier stages sent.
    pub stage: u32,
}

impl Step {
    /// Whether the destinations get partial results, not the call's elements.
    #[inline]
    pub fn result_form(&self) -> Form {
        match self.action {
            Action::Copy => self.sources[0].form,
            Action::Fold(Output::Partial) => Form::Partial,
            Action::Fold(Output::Final) => Form::Input,
        }
    }

    /// The ranks whose messages it reads.
    #[inline]
    pub fn senders(&self) -> impl Iterator<Item = u32> {
        self.sources.iter().filter_map(|source| source.place.peer())
    }

    /// Whether it sends or copies a block of the input, receives a block of the output, or folds
    /// one from a block of each of the `ranks`.
    pub(crate) fn is_plain(&self, ranks: u32) -> bool {
        let is_peer = |place: &Place| place.peer().is_some();
        let shaped = match (self.action, self.sources[0].place, &self.destinations[..]) {
            (Action::Copy, Place::Input(_), [Place::Output(_), rest @ ..] | rest) => {
                rest.iter().all(is_peer)
            }
            (Action::Copy, Place::Peer(..), [Place::Output(_)]) => true,
            (Action::Fold(Output::Final), _, [Place::Output(_)]) => {
                self.sources.len() == ranks as usize
            }
            _ => false,
        };
        shaped
            && self.span == Span::WHOLE
            && self.sources.iter().all(|source| source.form == Form::Input)
    }

    /// Sources, then destinations, each with its form and whether it is written.
    pub fn operands(&self) -> impl Iterator<Item = (Place, Form, bool)> {
        let sources = self.sources.iter().map(|source| (source.place, source.form, false));
        sources.chain(self.destinations.iter().map(|&place| (place, self.result_form(), true)))
    }

    /// Sources, then destinations, each with whether it is written.
    pub fn places(&self) -> impl Iterator<Item = (Place, bool)> {
        self.operands().map(|(place, _, written)| (place, written))
    }
}

/// One rank's part in an algorithm. Everything but `steps` and the place of its scratch is the same on every rank.
///
/// An executor goes through `steps` once per *iteration*, giving each step the round that
/// [`crate::Schedule::round_of`] says. In a pipelined plan that round lags the iteration by the
/// step's stage, and every message is consumed one iteration after it was sent.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Plan {
    /// What this is a plan of.
    pub algorithm: Algorithm,
    /// The root that it was made for, or 0.
    pub root: u32,
    /// What this rank does in a round.
    pub steps: Vec<Step>,
    /// The length of the longest chain of messages. In a pipelined plan it is the last stage.
    pub hops: u32,
    /// Whether the stages of different rounds overlap.
    pub pipelined: bool,
    /// Whether input may be sent by reference even in place. Output always may.
    pub zero_copy_in_place: bool,
    /// Whether any message or scratch holds partial results.
    pub widens: bool,
    /// Whether any such message may stay within a domain.
    pub(crate) maps_partials: bool,
    pub(crate) scratch: Option<Scratch>,
    /// No message is larger than the chunk divided by this.
    pub(crate) shares: u32,
    /// A bound on the chunks' worth of payload that a rank needs to have in flight on mapped links.
    pub(crate) volume: u32,
    pub(crate) limits: Limits,
    /// The longest block, in bytes, for which the plan [is plain](Self::is_plain).
    pub(crate) plain_bytes: Option<usize>,
}

impl Plan {
    /// Whether blocks of this size take one round, in which this rank only sends or copies whole
    /// blocks of its input, and makes blocks of its output from those of its own and its peers.
    #[inline]
    pub fn is_plain(&self, block_bytes: usize) -> bool {
        self.plain_bytes.is_some_and(|most| block_bytes <= most)
    }

    /// The part of the call's buffers that peers may read in place of the messages that `step`
    /// sends, provided that the call does not end before they have.
    #[inline]
    pub fn zero_copy_source(&self, step: &Step, in_place: bool) -> Option<Place> {
        match (step.action, step.sources[0].place, step.destinations[0]) {
            (Action::Copy, input @ Place::Input(_), _) if !in_place || self.zero_copy_in_place => {
                Some(input)
            }
            (Action::Copy, output @ Place::Output(_), _) | (_, _, output @ Place::Output(_)) => {
                Some(output)
            }
            _ => None,
        }
    }

    /// Cuts the steps into runs of at most `operands` sources and destinations (or one step), such
    /// that a run may first wait for all its messages and room, and then take its steps in any
    /// order.
    pub fn batches(&self, operands: usize) -> Vec<Range<usize>> {
        let mut batches: Vec<Range<usize>> = Vec::new();
        let mut touched = HashSet::new();
        let mut size = 0;
        for (index, step) in self.steps.iter().enumerate() {
            // Stages of a pipelined plan work on different rounds, but share their links.
            let key = |place: Place, written| {
                (place, written, if place.peer().is_some() { 0 } else { step.stage })
            };
            let depends = step.places().any(|(place, written)| match place {
                Place::Peer(..) => touched.contains(&key(place, written)),
                _ => touched.contains(&key(place, !written)),
            });
            let joins = index > 0
                && !depends
                && (self.pipelined || self.steps[index - 1].stage == step.stage);
            size += step.places().count();
            match batches.last_mut() {
                Some(batch) if joins && size <= operands => batch.end += 1,
                _ => {
                    batches.push(index..index + 1);
                    touched.clear();
                    size = step.places().count();
                }
            }
            touched.extend(step.places().map(|(place, written)| key(place, written)));
        }
        batches
    }
}
