//! The kinds of traffic between two ranks, each of which has connections of its own.

use serde::{Deserialize, Serialize};

/// Independent sets of connections between the same ranks. One traffic class never blocks another.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[repr(u8)]
pub enum TrafficClass {
    /// Collectives on host memory. A sender's buffer space is shared among its peers.
    Collective = 0,
    /// Send and receive on host memory. No peer or direction blocks another.
    PointToPoint,
    /// The GPU's proxy. It never uses shared memory.
    Device,
    /// Puts and signals that cannot go straight into their target's memory.
    OneSided,
    /// The proxy's further stripes.
    SecondDevice,
    /// Likewise.
    ThirdDevice,
    /// Likewise.
    FourthDevice,
}

impl TrafficClass {
    /// Every traffic class, in the order of its number.
    pub const ALL: [Self; 7] = [
        Self::Collective,
        Self::PointToPoint,
        Self::Device,
        Self::OneSided,
        Self::SecondDevice,
        Self::ThirdDevice,
        Self::FourthDevice,
    ];
    /// Those of the GPU's proxy, by stripe.
    pub const DEVICE: [Self; 4] =
        [Self::Device, Self::SecondDevice, Self::ThirdDevice, Self::FourthDevice];

    /// Which of the proxy's stripes it serves, if any.
    pub fn stripe(self) -> Option<usize> {
        Self::DEVICE.iter().position(|&class| class == self)
    }
}
