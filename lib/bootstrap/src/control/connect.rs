//! Connections between ranks, for the control plane and for data, made when first needed.
//!
//! Two ranks have at most one connection for each class. If both dial at once, both acceptors
//! decide by the same rule: a dial whose proof has been sent beats one whose proof has not, and if
//! both have been sent, the lower rank's dial wins.

use allfold_os::Descriptor;

use super::{CONTROL, Control, Neighbour, peer_status::CLASSES};
use crate::{
    Cause, Error, TrafficClass,
    cipher::Cipher,
    connection::{
        Address, Arrival, Connection, Dial, Dialled, Purpose, Report, Token, WIRE_VERSION,
    },
    frame::longest_frame,
    interface::{megabits, routes, take_turns},
};

impl Control {
    /// Starts to make a control connection to `peer`, unless there is one.
    pub(crate) fn connect_to(&mut self, peer: u32) {
        self.dial(peer, CONTROL);
    }

    fn is_connected(&self, peer: u32, class: u8) -> bool {
        match class {
            CONTROL => self.neighbours.contains_key(&peer),
            _ => self.data_connections.contains_key(&(peer, class)),
        }
    }

    pub(crate) fn dial(&mut self, peer: u32, class: u8) {
        let setup = &self.setup;
        if self.is_connected(peer, class)
            || self.dials.contains_key(&(peer, class))
            || self.is_leaving()
            || setup.peer_status.is_lost(peer)
        {
            return;
        }
        // Cards are missing only while joining, and then only a repair of the ring after a failure
        // needs them.
        let (Some(ours), Some(card)) = (setup.cards.get(&setup.rank), setup.cards.get(&peer))
        else {
            return;
        };
        let proved = self.on_this_host.get(peer as usize).copied();
        let mut addresses = Vec::new();
        if class == CONTROL && proved.unwrap_or(card.host_hint == ours.host_hint) {
            addresses.push(Address::Local(card.name));
        }
        if class != CONTROL || proved != Some(true) {
            let mut tcp = routes(&setup.interfaces, setup.family, &card.addresses, card.port);
            // The numbers go through the traffic classes once for each direction.
            let traffic = TrafficClass::ALL[usize::from(class) % TrafficClass::ALL.len()];
            if let Some(stripe) = traffic.stripe().filter(|_| class != CONTROL) {
                // The ranks of a host may have one stripe each, and the peer at their own place.
                let turn = stripe + setup.rank.min(peer) as usize;
                take_turns(&mut tcp, (&setup.interfaces, &setup.filter), turn, megabits);
            }
            addresses.extend(tcp.into_iter().map(Address::Tcp));
        }
        let purpose = Purpose { version: WIRE_VERSION, job: 0, from: setup.rank, to: peer, class };
        let dial = Dial::new(setup.key, purpose, addresses, Token::Dial(peer, class));
        self.dials.insert((peer, class), dial);
        self.advance_dial(peer, class);
    }

    pub(super) fn advance_dial(&mut self, peer: u32, class: u8) {
        let Some(dial) = self.dials.get_mut(&(peer, class)) else { return };
        if let Some(dialled) = dial.advance(&self.setup.poller) {
            let ours = &self.setup.interfaces;
            let is_outage = matches!(&dialled, Dialled::Failed(it) if it.is_unanswered(ours))
                && !self.departures.get(&peer).is_some_and(|one| one.lost);
            match self.dials.remove(&(peer, class)).filter(|_| is_outage).and_then(Dial::again) {
                Some(again) => _ = self.dials.insert((peer, class), again),
                None => self.conclude(peer, class, dialled),
            }
        }
        self.act_on_departure(peer);
    }

    fn conclude(&mut self, peer: u32, class: u8, dialled: Dialled) {
        match dialled {
            Dialled::Connected { socket, address, .. } => {
                let rank = self.setup.rank;
                tracing::debug!(
                    "rank {rank} connected to rank {peer} at {address} (traffic class {class})"
                );
                self.install(peer, class, socket, address.is_local());
            }
            Dialled::Failed(_) if self.departures.get(&peer).is_some_and(|one| one.lost) => {}
            Dialled::Failed(report) => self.give_up(peer, class, &report),
            Dialled::Exhausted(error) => {
                self.fail_locally(&Error::system(format!("connect to rank {peer}"), error));
            }
        }
    }

    fn give_up(&mut self, peer: u32, class: u8, report: &Report) {
        let from = self.describe(self.setup.rank);
        let what = format_args!("cannot be reached from {from}; tried {report}");
        let failure = self.accuse(Cause::Silent, peer, what);
        if class != CONTROL || self.root.is_some() {
            self.suspect(failure);
        } else if !report.is_unanswered(&self.setup.interfaces) {
            tracing::debug!("presuming that it has ended: {failure}");
            self.presume_ended(peer);
        } else {
            self.lose(failure);
        }
    }

    pub(super) fn accept(&mut self, token: Token) {
        let (Some(acceptor), setup) = (&mut self.acceptor, &self.setup) else { return };
        let key_for = |purpose: &Purpose| {
            let Purpose { from, to, class, .. } = *purpose;
            let class_exists = class == CONTROL || usize::from(class) < CLASSES;
            (to == setup.rank && from != to && from < setup.size && class_exists)
                .then_some(setup.key)
        };
        if let Token::Pending(number) = token {
            if let Some(arrival) = acceptor.advance(number, &key_for) {
                self.judge(arrival);
            }
        } else if let Err(error) = acceptor.accept(&setup.poller, &key_for) {
            self.fail_locally(&error);
        }
    }

    fn judge(&mut self, arrival: Arrival) {
        let (Purpose { from: peer, class, .. }, local) = (arrival.purpose, arrival.local);
        let committed = self.dials.get(&(peer, class)).is_some_and(Dial::is_committed);
        if self.is_connected(peer, class) || (committed && self.setup.rank < peer) {
            return arrival.decline();
        }
        self.dials.remove(&(peer, class));
        // The lock is held until `PeerStatus` shows the connection, and news of the dialler's
        // leaving needs the lock too. So whoever hears that news can find the data that the dialler
        // sent before it.
        self.install(peer, class, arrival.keep(), local);
        self.act_on_departure(peer);
    }

    fn install(&mut self, peer: u32, class: u8, socket: (Descriptor, Cipher), local: bool) {
        let setup = &self.setup;
        if class != CONTROL {
            setup.poller.forget(&socket.0);
            super::data_sockets::widen(&socket.0);
            // After an abort the socket is closed here, for the reason given at
            // `close_untaken_connections`.
            self.data_connections.insert((peer, class), (!self.aborted).then_some(socket));
            setup.peer_status.post_connection(peer, class, !self.aborted);
            self.eventful = true;
            return;
        }
        match Connection::new(
            socket,
            local,
            longest_frame(setup.size),
            &setup.poller,
            Token::Connection(peer),
        ) {
            Ok(mut connection) => {
                let unsent = self.unsent.remove(&peer).unwrap_or_default();
                unsent
                    .into_iter()
                    .chain(self.greeting())
                    .for_each(|parcel| connection.send(parcel));
                self.neighbours.insert(peer, Neighbour { connection, greeted: false });
            }
            Err(error) => self.fail_locally(&error),
        }
    }

    /// Closes the data connections that no worker has taken. A peer reads a connection to its end
    /// before it believes that nothing more will come, so an open connection with no worker behind
    /// it would keep that peer waiting.
    pub(super) fn close_untaken_connections(&mut self) {
        for (&(peer, class), socket) in &mut self.data_connections {
            *socket = None;
            self.setup.peer_status.post_connection(peer, class, false);
        }
    }

    pub(crate) fn take_connection(&mut self, peer: u32, class: u8) -> Option<(Descriptor, Cipher)> {
        let socket = self.data_connections.get_mut(&(peer, class))?.take()?;
        self.setup.peer_status.post_connection(peer, class, false);
        Some(socket)
    }
}
