//! Which ports and source addresses the settings allow. Pure: it works on a list of ports.

use std::fmt;

use allfold_bootstrap::RdmaConfig;

use allfold_topology::{Adapter, Gid, Reach};

/// A port, and its best address of each reach, best first. Never empty.
#[derive(Clone, Debug)]
pub(super) struct Choice {
    pub(super) adapter: Adapter,
    pub(super) gids: Vec<Gid>,
}

/// A set of [`Reach`]es, which ranks exchange. Bit 0 is the best.
pub(super) type Reaches = u8;

impl Choice {
    pub(super) fn reaches(&self) -> Reaches {
        self.gids.iter().fold(0, |set, gid| set | 1 << gid.reach as u8)
    }

    /// Our address of the best reach that a peer also has, which is the one it picks too.
    pub(super) fn towards(&self, theirs: Reaches) -> Option<Gid> {
        self.gids.iter().copied().find(|gid| theirs & 1 << gid.reach as u8 != 0)
    }
}

impl fmt::Display for Choice {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let gigabits = f64::from(self.adapter.megabits) / 1000.0;
        write!(f, "{}, {gigabits} Gb/s, {}", self.adapter, self.gids[0])
    }
}

/// The usable ports that have the best kind of address, or what is wrong with each.
pub(super) fn usable(adapters: &[Adapter], config: &RdmaConfig) -> Result<Vec<Choice>, String> {
    let (mut usable, mut refused) = (Vec::new(), Vec::new());
    for adapter in adapters {
        match judge(adapter, config) {
            Ok(choice) => usable.push(choice),
            Err(reason) => refused.push(format!("{adapter} {reason}")),
        }
    }
    let Some(best) = usable.iter().map(|choice| choice.gids[0].reach).min() else {
        let none = "this host has no RDMA device";
        return Err(if refused.is_empty() { none.to_owned() } else { refused.join("; ") });
    };
    usable.retain(|choice| choice.gids[0].reach == best);
    Ok(usable)
}

pub(super) fn judge(adapter: &Adapter, config: &RdmaConfig) -> Result<Choice, String> {
    let filter = config.devices.as_deref().unwrap_or_default();
    if !admits(filter, adapter) {
        return Err(format!("is ruled out by NCCL_IB_HCA={filter}"));
    }
    if !adapter.supported {
        return Err("is neither InfiniBand nor RoCE".to_owned());
    }
    if !adapter.active {
        return Err("is not active".to_owned());
    }
    let mut gids = adapter.gids.clone();
    // Job scripts set the index for RoCE and then meet InfiniBand, where NCCL too ignores it.
    let gid_index =
        config.gid_index.filter(|_| gids.iter().all(|gid| gid.reach != Reach::InfiniBand));
    gids.retain(|gid| {
        gid_index.map_or_else(|| allows(config, gid), |index| index == u32::from(gid.index))
    });
    gids.sort_by_key(|gid| (gid.reach, gid.index));
    gids.dedup_by_key(|gid| gid.reach);
    match gid_index {
        _ if !gids.is_empty() => Ok(Choice { adapter: adapter.clone(), gids }),
        None if adapter.gids.is_empty() => Err("has no address".to_owned()),
        _ => {
            let present: Vec<_> = adapter.gids.iter().map(Gid::to_string).collect();
            let wanted = gid_index.map_or(
                "that NCCL_IB_ADDR_FAMILY, NCCL_IB_ADDR_RANGE and NCCL_IB_ROCE_VERSION_NUM allow"
                    .into(),
                |index| format!("at NCCL_IB_GID_INDEX={index}"),
            );
            Err(format!("has nothing {wanted}, only [{}]", present.join(", ")))
        }
    }
}

/// Whether an address may be chosen. As in NCCL, only RoCE's are restricted.
fn allows(config: &RdmaConfig, gid: &Gid) -> bool {
    let (address, version) =
        (gid.address.to_canonical(), 1 + u8::from(gid.reach != Reach::Ethernet));
    gid.reach == Reach::InfiniBand
        || config.address_family.allows(address)
            && config.address_range.is_none_or(|range| range.contains(&address))
            && config.roce_version.is_none_or(|wanted| wanted == version)
}

/// A filter is `[^][=]NAME[:PORT],...`: `^` excludes, and names are prefixes unless `=` is there.
fn admits(filter: &str, adapter: &Adapter) -> bool {
    fn flag(text: &str, mark: char) -> (bool, &str) {
        text.trim_start().strip_prefix(mark).map_or((false, text), |rest| (true, rest))
    }
    let (exclude, rest) = flag(filter, '^');
    let (exact, rest) = flag(rest, '=');
    let mut entries = rest.split(',').map(str::trim).filter(|entry| !entry.is_empty()).peekable();
    if entries.peek().is_none() {
        return true;
    }
    let listed = entries.any(|entry| {
        // Newer NCCLs take further fields, which number rails and planes.
        let mut fields = entry.split(':').map(str::trim);
        let (name, port) = (fields.next().unwrap_or_default(), fields.next().unwrap_or_default());
        let named = if exact { adapter.device == name } else { adapter.device.starts_with(name) };
        named && (port.is_empty() || port.parse() == Ok(adapter.port))
    });
    listed != exclude
}

#[cfg(test)]
mod tests {
    use std::net::Ipv6Addr;

    use super::{Reach::*, *};

    fn adapter(device: &str, gigabits: u32, table: &[(u8, Reach)]) -> Adapter {
        let gid = |&(index, reach)| Gid { index, address: Ipv6Addr::LOCALHOST, reach };
        Adapter {
            device: device.to_owned(),
            port: 1,
            active: true,
            supported: true,
            megabits: gigabits * 1000,
            lid: 0,
            gids: table.iter().map(gid).collect(),
            place: None,
        }
    }

    fn config(devices: &str, gid_index: Option<u32>) -> RdmaConfig {
        RdmaConfig { devices: Some(devices.into()), gid_index, ..RdmaConfig::default() }
    }

    fn names(adapters: &[Adapter]) -> Vec<String> {
        let usable = usable(adapters, &config("", None)).unwrap();
        usable.into_iter().map(|choice| choice.adapter.device).collect()
    }

    #[test]
    fn filters_follow_nccl() {
        let adapters = ["mlx5_1", "mlx5_10", "mlx4_0"].map(|name| adapter(name, 100, &[]));
        for (filter, expected) in [
            ("", [true, true, true]),
            ("^", [true, true, true]),
            ("mlx5", [true, true, false]),
            ("mlx5_1", [true, true, false]),
            ("=mlx5_1", [true, false, false]),
            ("^mlx5", [false, false, true]),
            ("^=mlx5_1,mlx4_0", [false, true, false]),
            ("=mlx5_1:2,mlx4_0:1", [false, false, true]),
            ("=mlx5_1:1:0:0,mlx4_0::3", [true, false, true]),
            (" = mlx5_10 : 1 , mlx4_0, ", [false, true, true]),
        ] {
            assert_eq!(adapters.each_ref().map(|a| admits(filter, a)), expected, "{filter:?}");
        }
    }

    #[test]
    fn only_active_ports_with_the_best_kind_of_address_are_usable() {
        let adapters = [
            adapter("storage", 400, &[(3, Ipv4)]),
            adapter("first", 200, &[(0, InfiniBand)]),
            adapter("slow", 100, &[(0, InfiniBand)]),
            Adapter { active: false, ..adapter("down", 400, &[(0, InfiniBand)]) },
            adapter("second", 200, &[(0, InfiniBand)]),
        ];
        assert_eq!(names(&adapters), ["first", "slow", "second"]);
        let unaddressed = adapter("unaddressed", 400, &[(0, Ethernet), (1, LinkLocalIpv6)]);
        assert_eq!(names(&[unaddressed, adapter("routable", 25, &[(3, Ipv4)])]), ["routable"]);
    }

    #[test]
    fn hosts_with_different_tables_meet_on_the_best_common_kind() {
        let pick = |table, index| judge(&adapter("a", 100, table), &config("", index)).unwrap();
        let table = [(0, Ethernet), (1, LinkLocalIpv6), (5, Ipv6), (7, Ipv4), (9, Ipv4)];
        let (both, only_v6) = (pick(&table, None), pick(&[(1, LinkLocalIpv6), (2, Ipv6)], None));
        let index = |ours: &Choice, theirs: &Choice| Some(ours.towards(theirs.reaches())?.index);
        assert_eq!(index(&both, &both), Some(7));
        assert_eq!((index(&both, &only_v6), index(&only_v6, &both)), (Some(5), Some(2)));

        let forced = pick(&table, Some(9));
        assert_eq!((index(&forced, &both), index(&forced, &only_v6)), (Some(9), None));
        let infiniband = pick(&[(0, InfiniBand)], Some(3));
        assert_eq!((index(&infiniband, &infiniband), index(&infiniband, &both)), (Some(0), None));
    }

    #[test]
    fn a_roce_address_keeps_to_the_family_range_and_version_unless_its_index_is_given() {
        use allfold_bootstrap::Family::{Any, V4, V6};
        let mut roce = adapter("a", 100, &[(0, Ethernet), (1, Ipv4), (2, Ipv4), (3, Ipv6)]);
        let addresses =
            ["::ffff:192.0.2.1", "::ffff:192.0.2.1", "::ffff:198.51.100.1", "2001:db8::1"];
        (roce.gids.iter_mut().zip(addresses))
            .for_each(|(gid, it)| gid.address = it.parse().unwrap());
        for (address_family, range, roce_version, gid_index, expected) in [
            (Any, "", None, None, Some(&[1, 3, 0][..])),
            (V4, "", None, None, Some(&[1, 0])),
            (V6, "", None, None, Some(&[3])),
            (Any, "198.51.100.0/24", None, None, Some(&[2])),
            (Any, "2001:db8::/32", None, None, Some(&[3])),
            (Any, "", Some(1), None, Some(&[0])),
            (Any, "", Some(2), None, Some(&[1, 3])),
            (V6, "", Some(1), None, None),
            (V6, "", Some(1), Some(2), Some(&[2])),
        ] {
            let address_range = range.parse().ok();
            let config =
                RdmaConfig { address_family, address_range, roce_version, ..config("", gid_index) };
            match judge(&roce, &config) {
                Ok(it) => {
                    assert!(it.gids.iter().map(|gid| &gid.index).eq(expected.unwrap()), "{it:?}")
                }
                Err(reason) => {
                    assert!(expected.is_none() && reason.contains("NCCL_IB_ADDR_FAMILY"))
                }
            }
            assert!(judge(&adapter("b", 100, &[(0, InfiniBand)]), &config).is_ok());
        }
    }

    #[test]
    fn a_refusal_says_what_is_wrong_with_each_port() {
        let adapters = [
            adapter("other", 100, &[(0, Ipv4)]),
            Adapter { supported: false, ..adapter("x_efa", 100, &[]) },
            Adapter { active: false, ..adapter("x_down", 100, &[]) },
            adapter("x_up", 100, &[(1, Ipv6)]),
        ];
        assert_eq!(
            usable(&adapters, &config("x", Some(3))).unwrap_err(),
            "other:1 is ruled out by NCCL_IB_HCA=x; x_efa:1 is neither InfiniBand nor RoCE; \
             x_down:1 is not active; \
             x_up:1 has nothing at NCCL_IB_GID_INDEX=3, only [GID 1 (RoCE v2, ::1)]"
        );
        assert_eq!(usable(&[], &config("", None)).unwrap_err(), "this host has no RDMA device");
    }
}
