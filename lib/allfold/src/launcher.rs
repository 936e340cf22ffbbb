//! Finding this process's place in a job from the variables that its launcher set.

use std::{env, os::fd::BorrowedFd};

use crate::{Error, Result, UniqueId, join::check_size, log, settings::Values};

/// The names that one launcher gives its variables.
#[derive(Debug)]
struct Launcher {
    rank: &'static str,
    size: &'static str,
    local_rank: &'static str,
    local_size: &'static str,
    /// Whichever of these are set tell this job from others.
    job: &'static [&'static str],
}

/// The innermost first: `srun` may have started `mpirun`, and either may have started `torchrun`.
static LAUNCHERS: [Launcher; 4] = [
    Launcher {
        rank: "RANK",
        size: "WORLD_SIZE",
        local_rank: "LOCAL_RANK",
        local_size: "LOCAL_WORLD_SIZE",
        job: &["TORCHELASTIC_RUN_ID"],
    },
    Launcher {
        rank: "OMPI_COMM_WORLD_RANK",
        size: "OMPI_COMM_WORLD_SIZE",
        local_rank: "OMPI_COMM_WORLD_LOCAL_RANK",
        local_size: "OMPI_COMM_WORLD_LOCAL_SIZE",
        job: &["PMIX_NAMESPACE", "OMPI_MCA_ess_base_jobid"],
    },
    Launcher {
        rank: "PMI_RANK",
        size: "PMI_SIZE",
        local_rank: "MPI_LOCALRANKID",
        local_size: "MPI_LOCALNRANKS",
        job: &["SLURM_JOB_ID", "SLURM_STEP_ID"],
    },
    Launcher {
        rank: "SLURM_PROCID",
        size: "SLURM_STEP_NUM_TASKS",
        local_rank: "SLURM_LOCALID",
        local_size: "SLURM_STEP_TASKS_PER_NODE",
        job: &["SLURM_JOB_ID", "SLURM_STEP_ID"],
    },
];

/// A process's place in a job that `allfold run`, `torchrun`, `mpirun` (Open MPI or MPICH) or
/// Slurm's `srun` started. Setting `RANK`, `WORLD_SIZE` and `ALLFOLD_ROOT` by hand works too.
#[derive(Clone, Debug)]
pub struct Job {
    launcher: &'static Launcher,
    rank: usize,
    size: usize,
    local_rank: usize,
}

type Variables<'a> = &'a dyn Fn(&str) -> Option<String>;

fn variable(name: &str) -> Option<String> {
    env::var(name).ok().map(|value| value.trim().to_owned()).filter(|value| !value.is_empty())
}

fn number(variables: Variables<'_>, name: &str) -> Result<Option<usize>> {
    let parse = |text: String| {
        text.parse()
            .map_err(|_| Error::InvalidArgument(format!("{name} is {text:?}: use a number")))
    };
    variables(name).map(parse).transpose()
}

impl Job {
    /// Reads the launcher's variables.
    pub fn from_env() -> Result<Self> {
        Self::from_variables(&variable)
    }

    fn from_variables(variables: Variables<'_>) -> Result<Self> {
        for launcher in &LAUNCHERS {
            let rank = number(variables, launcher.rank)?;
            if let Some((rank, size)) = rank.zip(number(variables, launcher.size)?) {
                check_size(rank, size)?;
                // `srun` with a PMI plug-in sets MPICH's rank but only its own local rank.
                let local_rank = number(variables, launcher.local_rank)?;
                let local_rank = local_rank.or(number(variables, "SLURM_LOCALID")?).unwrap_or(0);
                return Ok(Self { launcher, rank, size, local_rank });
            }
        }
        Err(Error::InvalidUsage(
            "no launcher started this process: use `allfold run`, torchrun, mpirun or srun, or set \
             RANK, WORLD_SIZE and ALLFOLD_ROOT"
                .into(),
        ))
    }

    /// This process's rank.
    pub fn rank(&self) -> usize {
        self.rank
    }

    /// The number of ranks.
    pub fn size(&self) -> usize {
        self.size
    }

    /// This process's number among those on its host, or 0 if the launcher does not say.
    pub fn local_rank(&self) -> usize {
        self.local_rank
    }

    /// The id that every rank of the job arrives at by itself. It serves one communicator after
    /// another, if all ranks make them in the same order.
    pub fn id(&self) -> Result<UniqueId> {
        let values = log::load_settings()?.values;
        if self.size == 1 {
            return UniqueId::listen(&values);
        }
        let root = self.root(&variable, &values)?;
        UniqueId::at(&root, &values.secret.unwrap_or_else(|| self.name(&variable)))
    }

    fn name(&self, variables: Variables<'_>) -> String {
        self.launcher.job.iter().filter_map(|name| variables(name)).collect::<Vec<_>>().join(".")
    }

    fn root(&self, variables: Variables<'_>, values: &Values) -> Result<String> {
        if let Some(root) = values.root.clone().or(values.comm_id.clone()) {
            return Ok(root);
        }
        let master_port = number(variables, "MASTER_PORT")?;
        let one_host = variables(self.launcher.local_size) == Some(self.size.to_string());
        let host = variables("MASTER_ADDR")
            .or_else(|| one_host.then(|| "localhost".into()))
            .or_else(|| variables("SLURM_STEP_NODELIST").as_deref().map(first_host))
            .ok_or_else(|| {
                let text = "the launcher does not say where rank 0 is: set ALLFOLD_ROOT=host:port";
                Error::InvalidUsage(text.into())
            })?;
        let key = master_port.unwrap_or_else(|| {
            let start = one_host.then(|| pmi_process(variables)).flatten().unwrap_or(0);
            let mix = |key: usize, byte| key.wrapping_mul(31).wrapping_add(usize::from(byte));
            self.name(variables).bytes().fold(start, mix)
        });
        // PyTorch's store holds MASTER_PORT, and another job's store often holds the next port. The
        // default range is below both those and the ports that the kernel hands out.
        let ports = values.ports.clone().unwrap_or(20000..=28999);
        let mut from_key = ports.clone().cycle().skip(key % ports.len()).take(2);
        let port =
            from_key.find(|&port| Some(port.into()) != master_port).unwrap_or(*ports.start());
        let bare_ipv6 = host.contains(':') && !host.starts_with('[');
        Ok(if bare_ipv6 { format!("[{host}]:{port}") } else { format!("{host}:{port}") })
    }
}

/// The first name in a list such as `gpu[07-12,15],login1`.
fn first_host(list: &str) -> String {
    let (mut name, mut rest) = (String::new(), list);
    loop {
        let end = rest.find(['[', ',']).unwrap_or(rest.len());
        name += &rest[..end];
        let Some((range, after)) = rest[end..].strip_prefix('[').and_then(|it| it.split_once(']'))
        else {
            return name;
        };
        name += range.split(['-', ',']).next().unwrap_or_default();
        rest = after;
    }
}

/// MPICH gives a job no name, but one process holds the other end of all its ranks' PMI sockets.
fn pmi_process(variables: Variables<'_>) -> Option<usize> {
    let descriptor = variables("PMI_FD")?.parse().ok().filter(|&descriptor| descriptor >= 0)?;
    // SAFETY: it is only asked for its peer, which is harmless whatever it is, even closed.
    let socket = unsafe { BorrowedFd::borrow_raw(descriptor) };
    let peer = rustix::net::sockopt::socket_peercred(socket).ok()?;
    Some(peer.pid.as_raw_nonzero().get() as usize)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The rank, size, local rank and root for an environment such as "A=1 B=2".
    fn place(environment: &str, values: &Values) -> Result<(usize, usize, usize, String)> {
        let pairs = environment.split_whitespace().filter_map(|pair| pair.split_once('='));
        let get = |name: &str| pairs.clone().find(|pair| pair.0 == name).map(|pair| pair.1.into());
        let job = Job::from_variables(&get)?;
        Ok((job.rank, job.size, job.local_rank, job.root(&get, values)?))
    }

    const SRUN: &str = "SLURM_PROCID=5 SLURM_STEP_NUM_TASKS=8 SLURM_LOCALID=1 SLURM_JOB_ID=77 \
                        SLURM_STEP_TASKS_PER_NODE=4(x2) SLURM_STEP_NODELIST=gpu[07-08]";
    const TORCHRUN: &str = "RANK=3 WORLD_SIZE=4 LOCAL_RANK=2 MASTER_ADDR=::1 MASTER_PORT=29500";

    #[test]
    fn the_innermost_launcher_counts() {
        let place = |environment: &str| place(environment, &Values::default()).unwrap();
        assert_eq!(place(SRUN), (5, 8, 1, "gpu07:21760".into()));
        assert_eq!(place(&format!("{SRUN} {TORCHRUN}")), (3, 4, 2, "[::1]:22500".into()));
        let mpich = "PMI_RANK=1 PMI_SIZE=2 MPI_LOCALRANKID=1 MPI_LOCALNRANKS=2";
        assert_eq!(place(mpich), (1, 2, 1, "localhost:20000".into()));
    }

    #[test]
    fn the_root_keeps_to_the_port_range_and_off_the_stores_port() {
        let values = Values { ports: Some(29500..=29509), ..Values::default() };
        assert_eq!(place(TORCHRUN, &values).unwrap().3, "[::1]:29501");
    }

    #[test]
    fn what_is_missing_or_wrong_is_named() {
        let open_mpi = "OMPI_COMM_WORLD_RANK=0 OMPI_COMM_WORLD_SIZE=4 OMPI_COMM_WORLD_LOCAL_SIZE=2";
        for (environment, named) in [
            ("SLURM_PROCID=0 SLURM_NTASKS=4", "no launcher"),
            ("RANK=first WORLD_SIZE=2", "RANK is \"first\""),
            ("RANK=2 WORLD_SIZE=2", "rank 2 is not one of 2"),
            (open_mpi, "ALLFOLD_ROOT"),
        ] {
            let error = place(environment, &Values::default()).unwrap_err().to_string();
            assert!(error.contains(named), "{error}");
        }
    }

    #[test]
    fn slurms_lists_give_their_first_host() {
        for (list, first) in
            [("a", "a"), ("a,b", "a"), ("n[3,5],m", "n3"), ("r[1-2]n[08-09]x", "r1n08x")]
        {
            assert_eq!(first_host(list), first);
        }
    }
}
