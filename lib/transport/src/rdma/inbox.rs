//! The receiving half of a connection: its rings, and the records in them that are not yet read.
//!
//! A message of one record is read where it lies in its ring. One that came in pieces is put
//! together on the heap, and each piece's room goes back to the sender as soon as it has been
//! copied.

use std::{collections::VecDeque, mem, ops::Range};

use super::{
    credits::Debt,
    pool::Registered,
    wire::{ALIGNMENT, Label, PREFIX_BYTES, Prefix, RECORDS, Ring},
};
use crate::{
    MAX_MESSAGE, Message,
    region::{Regions, Target},
};

/// A put names bytes that are not registered, or brings another number of bytes than it names.
pub(super) struct OutOfBounds;

struct Record {
    ring: Ring,
    payload: Range<usize>,
    prefix: Prefix,
}

pub(super) struct Inbox {
    pub(super) narrow: Registered,
    pub(super) wide: Option<Registered>,
    pub(super) debt: Debt,
    records: VecDeque<Record>,
    /// The number of the next record, and by number those that have overtaken it.
    next: u8,
    early: [Option<(Ring, usize)>; RECORDS],
    /// What the newest record said was still to come of its message.
    awaited: u32,
    assembly: Vec<u8>,
    /// The label of the message in `assembly`, once it is whole.
    assembled: Option<Label>,
    /// Whether the oldest message is a put whose payload has been copied to its target.
    has_landed: bool,
    pub(super) copied_bytes: u64,
}

impl Inbox {
    pub(super) fn new(narrow: Registered) -> Self {
        Self {
            narrow,
            wide: None,
            debt: Debt::default(),
            records: VecDeque::new(),
            next: 0,
            early: [None; RECORDS],
            awaited: 0,
            assembly: Vec::new(),
            assembled: None,
            has_landed: false,
            copied_bytes: 0,
        }
    }

    fn region(&self, ring: Ring) -> Option<&Registered> {
        if ring == Ring::Wide { self.wide.as_ref() } else { Some(&self.narrow) }
    }

    /// Notes a record that has landed, and gives the credit of those that are now in order. `None`
    /// if any is bad.
    pub(super) fn arrive(&mut self, ring: Ring, offset: usize, number: u8) -> Option<u32> {
        let place = &mut self.early[usize::from(number) % RECORDS];
        if usize::from(number.wrapping_sub(self.next)) >= RECORDS
            || place.replace((ring, offset)).is_some()
        {
            return None;
        }
        let mut credit = 0_u32;
        while let Some((ring, offset)) = self.early[usize::from(self.next) % RECORDS].take() {
            credit = credit.checked_add(self.append(ring, offset)?)?;
            self.next = self.next.wrapping_add(1);
        }
        Some(credit)
    }

    fn append(&mut self, ring: Ring, offset: usize) -> Option<u32> {
        let line = self.region(ring)?.get(offset..offset + ALIGNMENT);
        let prefix = Prefix::decode(line, ring.bytes() - offset)?;
        let start = offset + PREFIX_BYTES + prefix.label.body_bytes();
        if self.awaited != 0 && self.awaited != prefix.bytes + prefix.following {
            return None;
        }
        self.awaited = prefix.following;
        let payload = start..start + prefix.bytes as usize;
        self.records.push_back(Record { ring, payload, prefix });
        Some(prefix.credit)
    }

    /// Copies out the pieces that have come of the oldest message, if it is in pieces.
    pub(super) fn assemble(&mut self) {
        while self.assembled.is_none()
            && let Some(Record { ring, payload, prefix }) = self.records.front()
            && (prefix.following != 0 || !self.assembly.is_empty())
        {
            let mut assembly = mem::take(&mut self.assembly);
            assembly.reserve_exact(payload.len() + prefix.following as usize);
            assembly.extend(self.region(*ring).map_or(&[][..], |ring| ring.get(payload.clone())));
            debug_assert!(assembly.len() <= MAX_MESSAGE);
            self.assembly = assembly;
            self.assembled = (prefix.following == 0).then_some(prefix.label);
            self.copied_bytes += payload.len() as u64;
            self.pop_record();
        }
    }

    /// Where the oldest message has been put, if it is a put that has not been shown yet.
    pub(super) fn unseen_target(&self) -> Option<Target> {
        self.oldest().filter(|_| !self.has_landed)?.0.target
    }

    /// The oldest message or put, if `assemble` has left it whole.
    pub(super) fn message(
        &mut self,
        regions: &Regions,
    ) -> Result<Option<Message<'_>>, OutOfBounds> {
        let Some((Label { header, target }, mut payload)) = self.oldest() else { return Ok(None) };
        if let Some(target) = target {
            let landing = regions.landing(target).ok_or(OutOfBounds)?;
            let place = landing.payload().cast_mut();
            if !payload.is_empty() && payload.len() != place.len() || place.len() > MAX_MESSAGE {
                return Err(OutOfBounds);
            }
            if !mem::replace(&mut self.has_landed, true) {
                // SAFETY: the place is registered, and is left to this put.
                unsafe { place.cast::<u8>().copy_from(payload.cast(), payload.len()) };
                self.copied_bytes += payload.len() as u64;
            }
            payload = place;
        }
        // SAFETY: the bytes are ours or in a region, and stay as they are until they are released.
        Ok(Some(Message { header, payload: unsafe { &*payload } }))
    }

    fn oldest(&self) -> Option<(Label, *const [u8])> {
        if let Some(label) = self.assembled {
            return Some((label, &self.assembly[..]));
        }
        let Record { ring, payload, prefix } = self.records.front()?;
        let payload = self.region(*ring)?.get(payload.clone());
        (prefix.following == 0 && self.assembly.is_empty()).then_some((prefix.label, payload))
    }

    pub(super) fn release(&mut self) {
        self.has_landed = false;
        if self.assembled.take().is_none() {
            self.pop_record();
        } else if self.wide.is_some() {
            self.assembly = Vec::new();
        } else {
            self.assembly.clear();
        }
    }

    fn pop_record(&mut self) {
        if let Some(record) = self.records.pop_front() {
            self.debt.add(record.ring, record.prefix.label.body_bytes() + record.payload.len());
        }
    }

    pub(super) fn is_empty(&self) -> bool {
        self.records.is_empty() && self.assembled.is_none()
    }
}
