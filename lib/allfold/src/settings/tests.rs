use std::{fs, os::unix::ffi::OsStrExt, time::Duration};

use super::*;

/// Loads `environment`, where `{}` stands for a folder that holds `files` and is the home folder.
fn load(environment: &[(&str, &str)], files: &[(&str, &[u8])]) -> Result<Settings> {
    let folder = tempfile::tempdir().unwrap();
    files.iter().for_each(|(name, text)| fs::write(folder.path().join(name), text).unwrap());
    let variables = environment.iter().chain(&[("HOME", "{}")]).map(|(name, value)| {
        (name.to_string(), value.replace("{}", folder.path().to_str().unwrap()).into())
    });
    Assignments::gather(variables, &folder.path().join("system"))?.resolve()
}

fn from_file(text: &[u8]) -> Result<Settings> {
    load(&[("ALLFOLD_CONF_FILE", "~/ours")], &[("ours", text)])
}

#[test]
fn the_reference_page_is_the_table() {
    let row = |it: &Setting| {
        format!("| `{}` | {} | {} | {} |\n", it.name, it.choices, it.default, it.purpose)
    };
    let rows: String = TABLE.iter().map(row).collect();
    let table = format!("| Name | Values | Default | What it does |\n|---|---|---|---|\n{rows}\n");
    let page = fs::read_to_string(concat!(env!("CARGO_MANIFEST_DIR"), "/../../docs/settings.md"));
    assert!(page.unwrap().contains(&table), "docs/settings.md must have this table:\n{table}");
}

#[test]
fn times_are_read_as_people_type_them() {
    let timeout = |text| load(&[("ALLFOLD_TIMEOUT", text)], &[]).map(|it| it.values.timeout);
    for text in ["90", "90s", " 90 S ", "'90'", "1.5m", "1.5 Minutes", "90000ms", "\"90 sec\"\r"] {
        assert_eq!(timeout(text), Ok(Some(Some(Duration::from_secs(90)))), "{text}");
    }
    for text in ["off", "OFF", "0", "0s", "none", "False"] {
        assert_eq!(timeout(text), Ok(Some(None)), "{text}");
    }
    for text in ["soon", "-1", "1,5m", "5 fortnights", "1e99", "nan"] {
        let error = timeout(text).unwrap_err().to_string();
        assert!(error.contains("ALLFOLD_TIMEOUT") && error.contains("`5m`"), "{error}");
    }
    assert_eq!(timeout(""), Ok(None));
}

#[test]
fn lists_ranges_sizes_and_switches_are_too() {
    let values = |name, text| load(&[(name, text)], &[]).map(|it| it.values);
    let chosen = values("ALLFOLD_TRANSPORT", "TCP, shm,").unwrap().transports.unwrap();
    assert_eq!((chosen.shm, chosen.tcp, chosen.rdma), (true, true, false));
    assert_eq!(values("ALLFOLD_PORT_RANGE", "5000 - 5009").unwrap().ports, Some(5000..=5009));
    assert_eq!(values("ALLFOLD_CACHE_SIZE", "'4 mb'").unwrap().cache_bytes, Some(4 << 20));
    assert_eq!(values("NCCL_IB_DISABLE", "True").unwrap().ib_disable, Some(true));
    assert_eq!(values("ALLFOLD_ROOT", "tcp://[::1]:99").unwrap().root.unwrap(), "[::1]:99");
    for (name, text) in [
        ("ALLFOLD_TRANSPORT", "udp"),
        ("ALLFOLD_TRANSPORT", ","),
        ("ALLFOLD_PORT_RANGE", "9-1"),
        ("ALLFOLD_CACHE_SIZE", "large"),
        ("ALLFOLD_ROOT", "node7"),
        ("ALLFOLD_ENABLE", "maybe"),
        ("ALLFOLD_LOG", "loud"),
        ("ALLFOLD_CONF_FILE", "{}/absent"),
        ("ALLFOLD_CONF_FILE", "/dev/zero"),
    ] {
        assert!(values(name, text).unwrap_err().to_string().starts_with(name), "{name}={text}");
    }
}

#[test]
fn files_are_read_as_editors_leave_them() {
    let wide = "\u{FEFF}ALLFOLD_SECRET=a#b\r\n".encode_utf16().flat_map(u16::to_le_bytes);
    for text in [
        &b"ALLFOLD_SECRET=a#b"[..],
        b"\xEF\xBB\xBFALLFOLD_SECRET=a#b\r\n\r\n",
        b"# caf\xE9\rALLFOLD_SECRET=a#b\r",
        b"  export\tallfold_secret = a#b # the secret\n",
        b"ALLFOLD_SECRET=old\nALLFOLD_SECRET='a#b'# it's new\n",
        &wide.collect::<Vec<_>>(),
    ] {
        let settings = from_file(text).unwrap();
        assert_eq!(settings.values.secret, Some("a#b".into()), "{}", text.escape_ascii());
        assert!(settings.warnings.is_empty() && !format!("{settings:?}").contains("a#b"));
    }
    assert_eq!(from_file(b"NCCL_HOSTID=\"a #b\"").unwrap().values.host_id.unwrap(), "a #b");
    for text in [&b"\nALLFOLD_TIMEOUT 5m"[..], b"\nALLFOLD_SECRET=\"a", b"\nALLFOLD_TIMEOUT=5x"] {
        assert!(from_file(text).unwrap_err().to_string().contains("ours:2"));
    }
}

#[test]
fn secrets_names_and_paths_in_the_environment_are_bytes() {
    let load = |name: &str, bytes| {
        let environment = [(name.to_owned(), OsStr::from_bytes(bytes).to_owned())].into_iter();
        Assignments::gather(environment, Path::new("/absent"))?.resolve().map(|it| it.values)
    };
    assert_eq!(load("ALLFOLD_SECRET", b" 'a\xFF'").unwrap().secret.unwrap().as_bytes(), b"a\xFF");
    let kernels = load("ALLFOLD_KERNELS", b"/caf\xE9").unwrap().kernels.unwrap();
    assert_eq!(kernels.as_os_str().as_bytes(), b"/caf\xE9");
    let host = |bytes| load("NCCL_HOSTID", bytes).unwrap().host_id.unwrap();
    assert!(host(b"\xFE") != host(b"\xFF") && host(b"\xFF") != host(br"\xff"));
    assert!(load("ALLFOLD_ROOT", b"n\xFF:1").unwrap_err().to_string().starts_with("ALLFOLD_ROOT"));
}

#[test]
fn a_value_in_a_file_that_is_not_text_is_refused_by_line() {
    let half_a_pair = "\u{FEFF}\nALLFOLD_SECRET=".encode_utf16().chain([0xD800]);
    let half_a_pair: Vec<_> = half_a_pair.flat_map(u16::to_be_bytes).collect();
    for text in [&b"\nALLFOLD_SECRET=a\xFF"[..], b"\nNCCL_HOSTID='\xE9'", &half_a_pair] {
        let error = from_file(text).unwrap_err().to_string();
        assert!(error.contains("ours:2) is not valid text"), "{error}");
    }
    let nccls = |text: &[u8]| load(&[], &[(".nccl.conf", text)]);
    assert!(nccls(b"ALLFOLD_SECRET=\xFF").is_err());
    let settings = nccls(b"NCCL_HOSTID=\xFF\nNCCL_IB_HCA=mlx5 # caf\xE9").unwrap();
    assert_eq!((settings.values.host_id, settings.values.ib_hca), (None, Some("mlx5".into())));
    assert!(settings.warnings[0].contains(".nccl.conf:1"));
}

#[test]
fn the_nearest_source_wins() {
    let names = ["NCCL_HOSTID", "NCCL_IB_HCA", "NCCL_SOCKET_IFNAME", "NCCL_DEBUG_FILE"];
    let file = |count, value| names[..count].iter().map(move |name| format!("{name}={value}\n"));
    let [ours, users, system] =
        [(2, "b"), (3, "c"), (4, "d")].map(|(count, value)| file(count, value).collect::<String>());
    let settings = load(
        &[("NCCL_HOSTID", "a"), ("ALLFOLD_CONF_FILE", "{}/ours")],
        &[("ours", ours.as_ref()), (".nccl.conf", users.as_ref()), ("system", system.as_ref())],
    );
    let entries = settings.unwrap().entries;
    let entry = |name| entries.iter().find(|entry| entry.setting.name == name).unwrap();
    assert_eq!(names.map(|name| entry(name).value.clone().unwrap()), ["a", "b", "c", "d"]);
    assert_eq!(entry(names[0]).source, Source::Environment);
    assert!(entry(names[2]).source.to_string().ends_with(".nccl.conf:3"));
}

#[test]
fn typos_get_a_warning_and_nccls_oddities_stop_nothing() {
    let warnings = |name, value| load(&[(name, value)], &[]).unwrap().warnings;
    for name in ["ALLFOLD_TIMOUT", "ALFOLD_TIMEOUT", "allfold_timeout"] {
        assert!(warnings(name, "5")[0].ends_with("did you mean ALLFOLD_TIMEOUT?"), "{name}");
    }
    assert!(warnings("NCCL_MAX_CTAS", "many")[0].contains("NCCL_MAX_CTAS"));
    let others = [("PATH", "/bin"), ("ALLFOLD_KERNEL_IMAGES", "kernels")];
    for (name, value) in [[("NCCL_DEBUG", "debug"), ("NCCL_ALGO", "Ring")], others].concat() {
        assert_eq!(warnings(name, value), [""; 0]);
    }
}

#[test]
fn the_p2p_level_is_read_as_nccl_reads_it() {
    use allfold_cuda::Distance::*;
    let level = |environment: &[_]| load(environment, &[]).unwrap().values.p2p_level();
    for (texts, expected) in [
        (&["LOC", "loc", "0", "00"][..], Loc),
        (&["NVL", "nvl", "NVB", "C2C"], Nvl),
        (&["Pix", "1", "'1'", "1.0"], Pix),
        (&["PXB", "P2C", "PXN", "2", "0x2"], Pxb),
        (&["PHB", "3", "03"], Phb),
        (&["SYS", "4", "5", "99999999999999999999999"], Sys),
    ] {
        for text in texts {
            assert_eq!(level(&[("NCCL_P2P_LEVEL", text)]), Some(expected), "{text}");
        }
    }
    for text in ["", "near", "-1"] {
        assert_eq!(level(&[("NCCL_P2P_LEVEL", text)]), None, "{text}");
    }
    assert!(load(&[("NCCL_P2P_LEVEL", "near")], &[]).unwrap().warnings[0].contains("`PXB`"));
    for (disable, expected) in [("1", Loc), ("0x1", Loc), ("0", Nvl)] {
        assert_eq!(
            level(&[("NCCL_P2P_LEVEL", "NVL"), ("NCCL_P2P_DISABLE", disable)]),
            Some(expected)
        );
    }
}

#[test]
fn nccls_ways_to_avoid_a_path_reach_the_links_and_the_gpu() {
    let values = |name, text| load(&[(name, text)], &[]).unwrap().values;
    let net = |name, text| crate::recipe::net_config(&values(name, text));
    for (name, tcp, rdma) in [("socket", true, false), ("IB", false, true), ("OFI", true, true)] {
        assert_eq!(
            net("NCCL_NET", name).transports,
            allfold_bootstrap::Transports { shm: true, tcp, rdma, plugin: tcp && rdma }
        );
    }
    assert!(
        net("NCCL_NET", "AWS Libfabric").plugin.is_preferred
            && !net("NCCL_IB_TC", "1").plugin.is_preferred
    );
    assert_eq!(net("NCCL_NET_PLUGIN", "ofi, /opt/x.so,").plugin.names, ["ofi", "/opt/x.so"]);
    assert!(!net("NCCL_NET_PLUGIN", "None").transports.plugin);
    assert_eq!(net("NCCL_IB_TIMEOUT", "22").rdma.timeout, 22);
    assert_eq!(net("NCCL_IB_RETRY_CNT", "13").rdma.retries, 7);
    assert_eq!(net("NCCL_IB_QPS_PER_CONNECTION", "4").rdma.queue_pairs, 4);
    assert!(!net("NCCL_IB_PCI_RELAXED_ORDERING", "0").rdma.relaxed_ordering);
    assert!(
        !net("NCCL_CROSS_NIC", "0").rdma.crosses_rails
            && net("NCCL_CROSS_NIC", "2").rdma.crosses_rails
    );
    assert_eq!(
        net("NCCL_IB_ADDR_FAMILY", "AF_INET6").rdma.address_family,
        allfold_bootstrap::Family::V6
    );
    let range = net("NCCL_IB_ADDR_RANGE", "192.0.2.0/24").rdma.address_range;
    assert_eq!(range.unwrap().to_string(), "192.0.2.0/24");
    assert_eq!(net("NCCL_IB_ROCE_VERSION_NUM", "1").rdma.roce_version, Some(1));
    assert_eq!(net("NCCL_IB_PKEY", "0x2").rdma.partition_index, 2);

    assert!(Values::default().zero_copy() && Values::default().virtual_memory());
    assert!(!values("NCCL_CUMEM_ENABLE", "0").virtual_memory());
    assert!(!values("NCCL_LOCAL_REGISTER", "0").zero_copy());
    assert!(!values("NCCL_P2P_DIRECT_DISABLE", "1").zero_copy());
    let limits =
        |pair: [_; 2]| load(&[("NCCL_MAX_CTAS", pair[0]), ("NCCL_MAX_NCHANNELS", pair[1])], &[]);
    for pair in [["2", "8"], ["8", "2"], ["", "2"]] {
        assert_eq!(limits(pair).unwrap().values.max_blocks(), Some(2));
    }
}
