//! Judges what `allfold::system` found: the driver and GPUs, the network, RDMA and locked memory.

use std::net::IpAddr;
use std::path::Path;

use allfold::system::Survey;
use allfold_check::matrix;
use serde_json::json;

use super::findings::Findings;

/// The locked-memory limit is called low if it allows fewer RDMA links than this.
const FEW_LINKS: u64 = 64;

pub(super) fn examine(survey: &Survey, findings: &mut Findings) {
    let cpu = format!("{}, reductions use {}", std::env::consts::ARCH, survey.instruction_set);
    findings.topic(
        "cpu",
        [cpu],
        json!({"arch": std::env::consts::ARCH, "simd": survey.instruction_set}),
    );
    driver(&survey.driver, has_nvidia_driver(), findings);
    findings.topic("gpus", survey.gpus.clone(), json!(survey.gpus));
    kernels(&survey.machine_code, findings);
    network(&survey.interfaces, findings);
    rdma(&survey.rdma_ports, &survey.rdma_choice, findings);
    findings.topic("topology", survey.topology.clone(), json!(survey.topology));
    plugin(survey.plugin.as_ref(), findings);
    let per_link = (!survey.rdma_ports.is_empty()).then_some(survey.locked_bytes_per_link as u64);
    locked_memory(survey.locked_memory_limit, per_link, findings);
}

fn kernels(machine_code: &[i32], findings: &mut Findings) {
    let names: Vec<_> = machine_code.iter().map(i32::to_string).collect();
    let line = match names.is_empty() {
        true => "PTX alone, which the driver compiles at the first start".into(),
        false => format!("machine code for sm {}, and PTX for other GPUs", names.join(", ")),
    };
    findings.topic("kernels", [line], json!(machine_code));
}

/// Whether either half of NVIDIA's driver is here, in working order or not.
fn has_nvidia_driver() -> bool {
    // SAFETY: the survey has already loaded this library, if it is there, and no symbol is used.
    Path::new("/dev/nvidiactl").exists()
        || unsafe { libloading::Library::new("libcuda.so.1") }.is_ok()
}

fn driver(driver: &Result<(u32, u32), String>, is_installed: bool, findings: &mut Findings) {
    let rows = matrix::rows();
    let (major, minor) = match driver {
        Ok(version) => *version,
        Err(why) => {
            findings.topic(
                "driver",
                [format!("none ({why}); matrix row cpu")],
                json!({"error": why, "row": "cpu"}),
            );
            if let Some(oldest) = rows.first().filter(|_| is_installed) {
                let mend = format!(
                    "install NVIDIA's driver {} or later, look at CUDA_VISIBLE_DEVICES, and give a container `--gpus all`",
                    oldest.driver
                );
                findings.warning(
                    format!("there is an NVIDIA driver, but GPUs cannot be used: {why}"),
                    mend,
                );
            }
            return;
        }
    };
    let row =
        rows.iter().rev().find(|row| u32::from(row.major) <= major).map_or("cpu", |row| &row.name);
    let release = std::fs::read_to_string("/sys/module/nvidia/version").ok();
    let release = release.as_deref().map(str::trim);
    let line = format!(
        "{}for CUDA {major}.{minor}; matrix row {row}",
        release.map(|it| format!("{it}, ")).unwrap_or_default()
    );
    findings.topic(
        "driver",
        [line],
        json!({"version": release, "cuda": format!("{major}.{minor}"), "row": row}),
    );
}

fn network(interfaces: &Result<Vec<(String, IpAddr)>, String>, findings: &mut Findings) {
    let mend = "name an interface from `ip address` in NCCL_SOCKET_IFNAME, or unset that";
    let picked = interfaces.as_ref().ok().and_then(|all| all.first());
    let value = picked.map(|(name, address)| json!({"interface": name, "address": address}));
    findings.topic(
        "network",
        picked.map(|(name, address)| format!("{name} {address}")),
        value.into(),
    );
    if let Err(why) = interfaces {
        findings.error(why, mend);
    } else if let Some((name, _)) = picked.filter(|(_, address)| address.is_loopback()) {
        findings.warning(
            format!("ranks on other machines cannot reach {name}, which is a loopback"),
            mend,
        );
    }
}

fn rdma(ports: &[String], choice: &Result<String, String>, findings: &mut Findings) {
    let outcome = match choice {
        Ok(choice) => format!("would use {choice}"),
        Err(why) => format!("not used: {why}"),
    };
    let value =
        json!({"ports": ports, "choice": choice.as_ref().ok(), "error": choice.as_ref().err()});
    findings.topic("rdma", ports.iter().cloned().chain([outcome]), value);
    if let Some(why) = choice.as_ref().err().filter(|_| !ports.is_empty()) {
        findings.warning(
            format!("there are RDMA devices, but allfold would not use them: {why}"),
            "look at ALLFOLD_TRANSPORT and NCCL_IB_* in `allfold settings`, and at the ports in `ibv_devinfo`; \
             give a container `--device /dev/infiniband`",
        );
    }
}

fn plugin(plugin: Option<&Result<String, String>>, findings: &mut Findings) {
    let started = plugin.and_then(|it| it.as_ref().ok());
    findings.topic("plugin", started.cloned(), json!(started));
    if let Some(Err(why)) = plugin {
        findings.warning(
            format!("the network plug-in does not start: {why}"),
            "look at NCCL_NET_PLUGIN and LD_LIBRARY_PATH, or set NCCL_NET_PLUGIN=none",
        );
    }
}

/// `per_link` is what an RDMA link locks, on a machine that can have one.
fn locked_memory(limit: Option<u64>, per_link: Option<u64>, findings: &mut Findings) {
    let line = limit.map_or("unlimited".into(), |bytes| format!("{} KiB", bytes >> 10));
    findings.topic("locked_memory", [line.clone()], limit.into());
    let links = limit.zip(per_link).and_then(|(limit, per_link)| limit.checked_div(per_link));
    if let Some(links) = links.filter(|&links| links < FEW_LINKS) {
        findings.warning(
            format!("a process may lock {line}, which is enough for {links} RDMA links"),
            "run `ulimit -l unlimited`; for Docker `--ulimit memlock=-1`; for systemd `LimitMEMLOCK=infinity`",
        );
    }
}

#[cfg(test)]
mod tests {
    use serde_json::Value;

    use super::*;

    fn found(examine: impl FnOnce(&mut Findings)) -> Value {
        let mut findings = Findings::default();
        examine(&mut findings);
        findings.to_json()
    }

    #[test]
    fn a_driver_gets_the_row_of_its_generation() {
        let rows = matrix::rows();
        let row_for =
            |major| found(|it| driver(&Ok((major, 4)), true, it))["driver"]["row"].clone();
        for row in &rows {
            assert_eq!(row_for(row.major.into()), row.name);
        }
        assert_eq!(row_for(99), rows.last().unwrap().name);
    }

    #[test]
    fn only_hardware_that_is_there_can_be_a_problem() {
        let problems = |report: Value| report["problems"].as_array().unwrap().len();
        assert_eq!(problems(found(|it| driver(&Err("too old".into()), false, it))), 0);
        assert_eq!(problems(found(|it| driver(&Err("too old".into()), true, it))), 1);
        assert_eq!(problems(found(|it| rdma(&[], &Err("down".into()), it))), 0);
        assert_eq!(problems(found(|it| rdma(&["mlx5_0".into()], &Err("down".into()), it))), 1);
        assert_eq!(problems(found(|it| locked_memory(Some(64 << 10), None, it))), 0);
        assert_eq!(problems(found(|it| locked_memory(None, Some(1 << 20), it))), 0);
        assert_eq!(problems(found(|it| locked_memory(Some(8 << 20), Some(1 << 20), it))), 1);
    }
}
