//! Places in the PCI tree, and the distances between them.

use std::fmt;
use std::path::Path;

use serde::{Deserialize, Serialize};

use crate::{entries, text};

/// What lies between two devices, in NCCL's terms. Shorter paths come first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Distance {
    /// Nothing. As a limit, it allows no path at all.
    Loc,
    /// NVLink, or nothing between ranks that share a GPU.
    Nvl,
    /// One PCI switch.
    Pix,
    /// Several PCI switches.
    Pxb,
    /// The host bridges of one NUMA node.
    Phb,
    /// The interconnect between NUMA nodes.
    Sys,
}

impl fmt::Display for Distance {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&format!("{self:?}").to_uppercase())
    }
}

/// Where a PCI device is.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Place {
    /// The addresses of the bridges above it, from the root port down, and then its own.
    chain: Vec<String>,
    /// Its NUMA node, if the kernel knows.
    pub numa_node: Option<u32>,
}

/// Whether a name is an address such as `0000:1b:00.0`.
fn is_address(name: &str) -> bool {
    let fields: Vec<_> = name.split([':', '.']).collect();
    fields.len() == 4 && fields.iter().all(|field| u32::from_str_radix(field, 16).is_ok())
}

impl Place {
    /// That of the device at or above this folder of sysfs, if there is one.
    pub fn of_folder(folder: &Path) -> Option<Self> {
        let folder = folder.canonicalize().ok()?;
        let address = |folder: &Path| {
            Some(folder.file_name()?.to_str().filter(|it| is_address(it))?.to_owned())
        };
        let mut chain: Vec<_> = folder.ancestors().filter_map(address).collect();
        chain.reverse();
        let device = folder.ancestors().find(|folder| address(folder).is_some())?;
        Some(Self { chain, numa_node: text(&device.join("numa_node")).parse().ok() })
    }

    /// That of the device with this address, in either case, as CUDA gives it.
    pub fn of_address(root: &Path, address: &str) -> Option<Self> {
        let address = Some(address.to_ascii_lowercase()).filter(|it| is_address(it))?;
        Self::of_folder(&root.join("bus/pci/devices").join(address))
    }

    /// The device's address.
    pub fn address(&self) -> &str {
        self.chain.last().expect("a chain ends with its device")
    }

    /// What lies between this device and another.
    pub fn distance(&self, other: &Self) -> Distance {
        let common = self.chain.iter().zip(&other.chain).take_while(|(a, b)| a == b).count();
        // Below a switch's upstream port come one of its downstream ports, and the device.
        let below = self.chain.len().max(other.chain.len()) - common;
        match common {
            0 if self.numa_node == other.numa_node => Distance::Phb,
            0 => Distance::Sys,
            _ if below <= 2 => Distance::Pix,
            _ => Distance::Pxb,
        }
    }
}

/// Every NVIDIA GPU of the host, whether or not this process may use it, in the order of the tree.
pub fn gpus(root: &Path) -> Vec<Place> {
    let is_gpu = |folder: &Path| {
        text(&folder.join("vendor")) == "0x10de" && text(&folder.join("class")).starts_with("0x03")
    };
    let found = entries(&root.join("bus/pci/devices")).filter(|(_, folder)| is_gpu(folder));
    let mut gpus: Vec<_> = found.filter_map(|(_, folder)| Place::of_folder(&folder)).collect();
    gpus.sort();
    gpus
}
