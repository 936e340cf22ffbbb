//! The host's RDMA ports.

use std::{fmt, fs, net::Ipv6Addr, path::Path};

use crate::{Place, entries, text};

/// How far packets from an address get, best first. Two ends need addresses of one kind.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Reach {
    /// InfiniBand.
    InfiniBand,
    /// RoCE v2 over IPv4.
    Ipv4,
    /// RoCE v2 over IPv6.
    Ipv6,
    /// The same, on one link.
    LinkLocalIpv4,
    /// Likewise.
    LinkLocalIpv6,
    /// RoCE v1: bare Ethernet frames.
    Ethernet,
}

/// An entry of a port's address table.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Gid {
    /// Its place in the table.
    pub index: u8,
    /// The address. One of IPv4 is mapped.
    pub address: Ipv6Addr,
    /// Its kind.
    pub reach: Reach,
}

/// One port of one device.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Adapter {
    /// The device's name.
    pub device: String,
    /// The port, counted from 1.
    pub port: u8,
    /// Whether it can carry packets now.
    pub active: bool,
    /// InfiniBand or RoCE. iWARP and EFA have no reliable connections of the kind we make.
    pub supported: bool,
    /// Its speed.
    pub megabits: u32,
    /// InfiniBand's address within a subnet; 0 on Ethernet.
    pub lid: u16,
    /// Its addresses.
    pub gids: Vec<Gid>,
    /// Where the device is, unless it is virtual.
    pub place: Option<Place>,
}

/// Every port of the host, in order of name.
pub fn adapters(root: &Path) -> Vec<Adapter> {
    let mut adapters: Vec<Adapter> = entries(&root.join("class/infiniband"))
        .flat_map(|(device, folder)| {
            let channel_adapter = text(&folder.join("node_type")).starts_with("1:");
            let place = Place::of_folder(&folder.join("device"));
            entries(&folder.join("ports")).filter_map(move |(port, folder)| {
                let port = read_port(&device, port.parse().ok()?, channel_adapter, &folder);
                Some(Adapter { place: place.clone(), ..port })
            })
        })
        .collect();
    // By length first, so that mlx5_10 follows mlx5_9.
    adapters.sort_by_key(|adapter| (adapter.device.len(), adapter.device.clone(), adapter.port));
    adapters
}

fn read_port(device: &str, port: u8, channel_adapter: bool, folder: &Path) -> Adapter {
    let field = |name: &str| text(&folder.join(name));
    let layer = field("link_layer");
    let infiniband = layer == "InfiniBand";
    // Tables may be longer, but a path's index has eight bits.
    let table = (0..=u8::MAX).map_while(|index| {
        Some((index, fs::read_to_string(folder.join(format!("gids/{index}"))).ok()?))
    });
    let gids = table
        // A hole is all zeros, or on some adapters a bare fe80:: prefix.
        .filter(|(_, entry)| !entry.ends_with(":0000:0000:0000:0000\n"))
        .filter_map(|(index, entry)| {
            let address: Ipv6Addr = entry.trim().parse().ok()?;
            let reach = match address.to_ipv4_mapped() {
                _ if infiniband => Reach::InfiniBand,
                _ if field(&format!("gid_attrs/types/{index}")) != "RoCE v2" => Reach::Ethernet,
                Some(v4) if v4.is_link_local() => Reach::LinkLocalIpv4,
                Some(_) => Reach::Ipv4,
                None if address.is_unicast_link_local() => Reach::LinkLocalIpv6,
                None => Reach::Ipv6,
            };
            Some(Gid { index, address, reach })
        })
        .collect();
    let gigabits = field("rate").split(' ').next().and_then(|number| number.parse::<f32>().ok());
    let lid = u16::from_str_radix(field("lid").trim_start_matches("0x"), 16).unwrap_or(0);
    Adapter {
        device: device.to_owned(),
        port,
        active: field("state").starts_with("4:"),
        supported: channel_adapter && (infiniband || layer == "Ethernet"),
        megabits: (gigabits.unwrap_or(0.0) * 1000.0) as u32,
        lid: if infiniband { lid } else { 0 },
        gids,
        place: None,
    }
}

impl fmt::Display for Adapter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}", self.device, self.port)
    }
}

impl fmt::Display for Gid {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let kind = match self.reach {
            Reach::InfiniBand => "InfiniBand",
            Reach::Ethernet => "RoCE v1",
            _ => "RoCE v2",
        };
        write!(f, "GID {} ({kind}, {})", self.index, self.address.to_canonical())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn tree(files: &[(&str, &str)]) -> Vec<Adapter> {
        let root = tempfile::tempdir().unwrap();
        for (name, content) in files {
            let file = root.path().join("class/infiniband").join(name);
            fs::create_dir_all(file.parent().unwrap()).unwrap();
            fs::write(file, format!("{content}\n")).unwrap();
        }
        adapters(root.path())
    }

    #[test]
    fn a_roce_table_with_holes_keeps_its_indices() {
        let found = tree(&[
            ("mlx5_0/node_type", "1: CA"),
            ("mlx5_0/ports/1/state", "4: ACTIVE"),
            ("mlx5_0/ports/1/link_layer", "Ethernet"),
            ("mlx5_0/ports/1/rate", "2.5 Gb/sec (1X SDR)"),
            ("mlx5_0/ports/1/gids/0", "fe80:0000:0000:0000:1ca8:e9ff:fea8:bb53"),
            ("mlx5_0/ports/1/gid_attrs/types/0", "IB/RoCE v1"),
            ("mlx5_0/ports/1/gids/1", "fe80:0000:0000:0000:1ca8:e9ff:fea8:bb53"),
            ("mlx5_0/ports/1/gid_attrs/types/1", "RoCE v2"),
            ("mlx5_0/ports/1/gids/2", "0000:0000:0000:0000:0000:0000:0000:0000"),
            ("mlx5_0/ports/1/gids/3", "fe80:0000:0000:0000:0000:0000:0000:0000"),
            ("mlx5_0/ports/1/gids/4", "0000:0000:0000:0000:0000:ffff:a9fe:0001"),
            ("mlx5_0/ports/1/gid_attrs/types/4", "RoCE v2"),
            ("mlx5_0/ports/1/gids/5", "2001:0db8:0000:0000:0000:0000:0000:0001"),
            ("mlx5_0/ports/1/gid_attrs/types/5", "RoCE v2"),
            ("mlx5_0/ports/1/gids/6", "0000:0000:0000:0000:0000:ffff:c000:0201"),
            ("mlx5_0/ports/1/gid_attrs/types/6", "RoCE v2"),
        ]);
        let [adapter] = &found[..] else { panic!("{found:?}") };
        assert!(adapter.active && adapter.supported);
        assert_eq!((adapter.megabits, adapter.lid), (2500, 0));
        let table: Vec<_> = adapter.gids.iter().map(|gid| (gid.index, gid.reach)).collect();
        use Reach::*;
        assert_eq!(
            table,
            [(0, Ethernet), (1, LinkLocalIpv6), (4, LinkLocalIpv4), (5, Ipv6), (6, Ipv4)]
        );
        assert_eq!(adapter.gids[4].to_string(), "GID 6 (RoCE v2, 192.0.2.1)");
    }

    #[test]
    fn devices_come_in_natural_order_with_their_kind() {
        let found = tree(&[
            ("mlx5_10/node_type", "1: CA"),
            ("mlx5_10/ports/2/state", "1: DOWN"),
            ("mlx5_10/ports/2/link_layer", "InfiniBand"),
            ("mlx5_10/ports/2/lid", "0x1f"),
            ("mlx5_10/ports/2/gids/0", "fe80:0000:0000:0000:0002:c903:0000:0001"),
            ("mlx5_9/node_type", "4: RNIC"),
            ("mlx5_9/ports/1/link_layer", "Ethernet"),
        ]);
        let [iwarp, down] = &found[..] else { panic!("{found:?}") };
        assert_eq!((iwarp.to_string().as_str(), iwarp.supported), ("mlx5_9:1", false));
        assert_eq!((down.port, down.lid, down.active, down.supported), (2, 31, false, true));
        assert_eq!(down.gids[0].reach, Reach::InfiniBand);
        assert_eq!(adapters(Path::new("/nonexistent")), []);
    }
}
