//! Which of this host's addresses to offer to peers, and in which order to try the peers'
//! addresses.
//!
//! Nothing here decides that a path works. Every usable address is offered, and a dial races them,
//! so the order only says which path wins when several work.

use std::{
    fmt, io,
    net::{IpAddr, SocketAddr, SocketAddrV6},
    str::FromStr,
};

use allfold_os::above_standard_streams;
use nix::{
    ifaddrs::{InterfaceAddress, getifaddrs},
    net::if_::InterfaceFlags,
    sys::socket::SockaddrStorage,
};

use crate::{Config, Error, Family, Result};

/// The most addresses that one rank offers.
pub(crate) const MAX_ADDRESSES: usize = 16;

/// A choice of interfaces, written as for `NCCL_SOCKET_IFNAME`: a comma-separated list of name
/// prefixes, or of whole names after `=`; a leading `^` excludes them. The default allows all.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct InterfaceFilter {
    exclude: bool,
    exact: bool,
    names: Vec<String>,
}

impl InterfaceFilter {
    pub(crate) fn allows_all(&self) -> bool {
        self.names.is_empty()
    }

    /// Where an interface comes in the user's order of preference, if it is allowed.
    fn place(&self, interface: &str) -> Option<usize> {
        let matches = |name: &String| match self.exact {
            true => interface == name,
            false => interface.starts_with(name),
        };
        let found = self.names.iter().position(matches);
        if self.exclude || self.allows_all() { found.is_none().then_some(0) } else { found }
    }
}

impl FromStr for InterfaceFilter {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let mut filter = Self::default();
        let items = text.split([',', ' ', '\t']).filter(|item| !item.is_empty());
        for item in items {
            let name = item.trim_start_matches(['^', '=']);
            let marks = &item[..item.len() - name.len()];
            // People repeat the mark on every name (`^lo,^docker`); that means the same.
            if filter.names.is_empty() {
                filter.exclude |= marks.contains('^');
                filter.exact |= marks.contains('=');
            } else if (marks.contains('^') && !filter.exclude)
                || (marks.contains('=') && !filter.exact)
            {
                return Err(Error::Invalid(format!(
                    "in the interface list {text:?}, `^` and `=` apply to the whole list and go at \
                     its start"
                )));
            }
            if !name.is_empty() {
                filter.names.push(name.to_owned());
            }
        }
        Ok(filter)
    }
}

impl fmt::Display for InterfaceFilter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (exclude, exact) = ("^".repeat(self.exclude.into()), "=".repeat(self.exact.into()));
        write!(f, "{exclude}{exact}{}", self.names.join(","))
    }
}

/// One address of a network interface that is up.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Interface {
    /// The interface's name, such as `eth0`.
    pub name: String,
    /// The address.
    pub address: IpAddr,
    mask: IpAddr,
    /// The interface's index if the address is link-local IPv6, else 0.
    scope: u32,
}

impl Interface {
    fn scoped(&self, address: IpAddr, port: u16) -> SocketAddr {
        match address {
            IpAddr::V4(_) => (address, port).into(),
            IpAddr::V6(address) => SocketAddrV6::new(address, port, 0, self.scope).into(),
        }
    }

    fn is_on_subnet_of(&self, other: IpAddr) -> bool {
        match (self.address, self.mask, other) {
            (IpAddr::V4(ours), IpAddr::V4(mask), IpAddr::V4(other)) => ours & mask == other & mask,
            (IpAddr::V6(ours), IpAddr::V6(mask), IpAddr::V6(other)) => ours & mask == other & mask,
            _ => false,
        }
    }

    /// Lower is better: InfiniBand, ordinary interfaces, bridges for containers and virtual
    /// machines, link-local addresses, loopback.
    fn class(&self) -> u8 {
        let named = |prefixes: &[&str]| prefixes.iter().any(|prefix| self.name.starts_with(prefix));
        match self.address {
            address if address.is_loopback() => 4,
            address if is_link_local(address) => 3,
            _ if named(&["docker", "virbr", "br-", "veth", "cni", "kube-"]) => 2,
            _ if named(&["ib"]) => 0,
            _ => 1,
        }
    }
}

fn is_link_local(address: IpAddr) -> bool {
    matches!(address, IpAddr::V6(address) if address.is_unicast_link_local())
}

/// The addresses that a rank with this configuration offers to its peers, best first.
///
/// With no filter the list may be empty: ranks on one host need no network.
pub fn interfaces(config: &Config) -> Result<Vec<Interface>> {
    let all = above_standard_streams(list)
        .map_err(|error| Error::system("list the network interfaces", error))?;
    let is_loopback =
        |one: &&Interface| one.address.is_loopback() && config.family.allows(one.address);
    let loopback = all.iter().filter(is_loopback).take(MAX_ADDRESSES).cloned().collect();
    // A choice that matches nothing is a mistake even where it is not needed.
    let chosen = choose(all, &config.interfaces, config.family)?;
    Ok(if config.one_host { loopback } else { chosen })
}

fn choose(all: Vec<Interface>, filter: &InterfaceFilter, family: Family) -> Result<Vec<Interface>> {
    let allowed =
        |one: &&Interface| family.allows(one.address) && filter.place(&one.name).is_some();
    let mut chosen: Vec<_> = all.iter().filter(allowed).cloned().collect();
    if chosen.is_empty() && (!filter.allows_all() || family != Family::Any) {
        let found: Vec<_> = all.iter().map(|one| format!("{} {}", one.name, one.address)).collect();
        let version = match family {
            Family::Any => "an",
            Family::V4 => "an IPv4",
            Family::V6 => "an IPv6",
        };
        let wanted = match filter.allows_all() {
            true => "NCCL_SOCKET_FAMILY".to_owned(),
            false => format!("NCCL_SOCKET_IFNAME={filter}"),
        };
        return Err(Error::Invalid(format!(
            "no interface that is up has {version} address and matches {wanted}; this host has: {}",
            if found.is_empty() { "none".to_owned() } else { found.join(", ") }
        )));
    }
    chosen.sort_by_key(|one| (filter.place(&one.name), one.class(), one.address.is_ipv6()));
    chosen.truncate(MAX_ADDRESSES);
    Ok(chosen)
}

/// The addresses to listen on: the offered interfaces if the configuration restricts them, and
/// otherwise an empty list, which means all.
pub(crate) fn places_to_listen(config: &Config, offered: &[Interface]) -> Vec<SocketAddr> {
    let chosen = offered.iter().filter(|_| config.one_host || !config.interfaces.allows_all());
    chosen.map(|interface| interface.scoped(interface.address, 0)).collect()
}

/// Orders a peer's addresses for dialling from `ours`: first those on a subnet of ours, then those
/// that need a router, then link-local ones, whose interface must be guessed. Ties keep the peer's
/// order. Loopback comes first if all the peer's addresses are ours too, and is otherwise tried
/// only if one side has no other address.
pub(crate) fn routes(
    ours: &[Interface],
    family: Family,
    theirs: &[IpAddr],
    port: u16,
) -> Vec<SocketAddr> {
    let mut routes = Vec::new();
    let only_loopback =
        theirs.iter().all(IpAddr::is_loopback) || ours.iter().all(|one| one.address.is_loopback());
    let is_here = theirs.iter().all(|&address| ours.iter().any(|one| one.address == address));
    for &address in theirs.iter().filter(|&&address| family.allows(address)) {
        if is_link_local(address) {
            let scoped = ours.iter().filter(|one| one.scope != 0);
            routes.extend(scoped.take(4).map(|one| (2, one.scoped(address, port))));
        } else {
            let near = ours.iter().any(|one| one.is_on_subnet_of(address));
            let cost = match address.is_loopback() {
                true if is_here => -1,
                true if only_loopback => 3,
                true => continue,
                false => i8::from(!near),
            };
            routes.push((cost, (address, port).into()));
        }
    }
    routes.sort_by_key(|&(cost, _)| cost);
    routes.into_iter().map(|(_, address)| address).collect()
}

/// The speed of an interface. Those of virtual machines often have none.
pub(crate) fn megabits(name: &str) -> Option<u32> {
    std::fs::read_to_string(format!("/sys/class/net/{name}/speed")).ok()?.trim().parse().ok()
}

/// Puts the route whose `turn` it is first, among those by interfaces that are as good as the
/// first route's. It does so only if the user has named the interfaces, since a network of the same
/// speed may be meant for something else.
pub(crate) fn take_turns(
    routes: &mut [SocketAddr],
    (ours, filter): (&[Interface], &InterfaceFilter),
    turn: usize,
    speed: impl Fn(&str) -> Option<u32>,
) {
    let by =
        |route: &SocketAddr| ours.iter().find(|it| it.scope == 0 && it.is_on_subnet_of(route.ip()));
    let Some(best) =
        routes.first().and_then(by).filter(|_| !filter.allows_all() && !filter.exclude)
    else {
        return;
    };
    let mut equals: Vec<(usize, &str)> = Vec::new();
    for (place, one) in routes.iter().enumerate().filter_map(|(place, it)| Some((place, by(it)?))) {
        if one.class() == best.class()
            && speed(&one.name) == speed(&best.name)
            && equals.iter().all(|it| it.1 != one.name)
        {
            equals.push((place, &one.name));
        }
    }
    routes[..=equals[turn % equals.len()].0].rotate_right(1);
}

fn list() -> io::Result<Vec<Interface>> {
    let ip_and_scope = |address: SockaddrStorage| match address.as_sockaddr_in6() {
        Some(v6) => Some((IpAddr::V6(v6.ip()), v6.scope_id())),
        None => Some((IpAddr::V4(address.as_sockaddr_in()?.ip()), 0)),
    };
    let describe = |one: InterfaceAddress| {
        let (address, scope) = ip_and_scope(one.address?)?;
        let (mask, _) = ip_and_scope(one.netmask?)?;
        Some(Interface { name: one.interface_name, address, mask, scope })
    };
    // Not IFF_RUNNING: that flag lags by up to a second behind an interface that already works.
    let up = getifaddrs()?.filter(|one| one.flags.contains(InterfaceFlags::IFF_UP));
    Ok(up.filter_map(describe).collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn host() -> Vec<Interface> {
        let one = |name: &str, address: &str, mask: &str, scope| Interface {
            name: name.into(),
            address: address.parse().unwrap(),
            mask: mask.parse().unwrap(),
            scope,
        };
        vec![
            one("lo", "127.0.0.1", "255.0.0.0", 0),
            one("docker0", "172.17.0.1", "255.255.0.0", 0),
            one("eth1", "10.0.1.5", "255.255.255.0", 0),
            one("eth10", "fd00::5", "ffff:ffff::", 0),
            one("ib0", "10.9.0.5", "255.255.0.0", 0),
            one("usb0", "fe80::5", "ffff:ffff::", 7),
        ]
    }

    fn chosen(filter: &str, family: Family) -> Result<String> {
        let chosen = choose(host(), &filter.parse()?, family)?;
        Ok(chosen.iter().map(|one| one.name.as_str()).collect::<Vec<_>>().join(" "))
    }

    #[test]
    fn every_form_of_the_filter() {
        for (filter, expected) in [
            ("", "ib0 eth1 eth10 docker0 usb0 lo"),
            ("eth1", "eth1 eth10"),
            ("=eth1", "eth1"),
            ("lo,ib", "lo ib0"),
            (" lo , ib, ", "lo ib0"),
            ("=eth10,=lo", "eth10 lo"),
            ("^eth,docker", "ib0 usb0 lo"),
            ("^eth,^docker", "ib0 usb0 lo"),
            ("^=eth1,docker", "ib0 eth10 docker0 usb0 lo"),
        ] {
            assert_eq!(chosen(filter, Family::Any).unwrap(), expected, "{filter:?}");
        }
        assert_eq!(chosen("eth", Family::V6).unwrap(), "eth10");
    }

    #[test]
    fn a_filter_that_cannot_work_says_why() {
        let error = chosen("wlan", Family::Any).unwrap_err().to_string();
        assert!(error.contains("=wlan") && error.contains("eth1 10.0.1.5"), "{error}");
        assert!(chosen("ib", Family::V6).unwrap_err().to_string().contains("IPv6"));
        assert!(chosen("eth,^eth1", Family::Any).unwrap_err().to_string().contains("whole list"));
    }

    #[test]
    fn stripes_take_turns_over_named_interfaces_of_one_kind_and_speed() {
        let one = |(name, net): (&str, u8)| Interface {
            name: name.into(),
            address: [10, net, 0, 1].into(),
            mask: [255, 255, 0, 0].into(),
            scope: 0,
        };
        let ours = [("eth0", 0), ("eth0", 1), ("eth1", 2), ("eth2", 3), ("docker0", 4)].map(one);
        let theirs = [0, 1, 2, 3, 4, 9].map(|net| IpAddr::from([10, net, 0, 2]));
        let firsts = |filter: &str| {
            [0, 1, 2].map(|turn| {
                let mut order = routes(&ours, Family::Any, &theirs, 5);
                take_turns(&mut order, (&ours, &filter.parse().unwrap()), turn, |name| {
                    Some(if name == "eth1" { 1000 } else { 100_000 })
                });
                assert!(theirs.iter().all(|&it| order.contains(&(it, 5).into())));
                order[0].ip()
            })
        };
        assert_eq!(firsts("eth,docker"), [theirs[0], theirs[3], theirs[0]]);
        assert_eq!([firsts(""), firsts("^lo")], [[theirs[0]; 3]; 2]);
    }

    #[test]
    fn near_addresses_are_dialled_first() {
        let theirs = ["127.0.0.1", "fe80::9", "192.0.2.1", "10.0.1.9"].map(|a| a.parse().unwrap());
        let order = |family| format!("{:?}", routes(&host(), family, &theirs, 5));
        assert_eq!(order(Family::Any), "[10.0.1.9:5, 192.0.2.1:5, [fe80::9%7]:5]");
        assert_eq!(order(Family::V6), "[[fe80::9%7]:5]");
        let here = ["10.0.1.5", "127.0.0.1"].map(|address| address.parse().unwrap());
        assert!(routes(&host(), Family::Any, &here, 5)[0].ip().is_loopback());
    }
}
