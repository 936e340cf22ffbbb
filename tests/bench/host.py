"""The contenders on host memory: allfold, each MPI, Gloo, and the floor."""

from __future__ import annotations

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

from cases import Case
from contender import SOURCES, Contender, output_of

BUILD = ("-O3", "-march=native", SOURCES / "host_bench.c")
FLAVOURS = {
    "Open MPI": r"\((?:Open MPI|OpenRTE)\) (\S+)",
    "Intel MPI": r"Intel\(R\) MPI Library.*Version (\S+)",
    "MPICH": r"HYDRA[\s\S]*?Version:\s+(\S+)",
}


class Mpi:
    """One installation, with host_bench built for it and its best settings for each row."""

    def __init__(self, prefix: Path, program: Path) -> None:
        self.program = program
        self.launcher = str(prefix / "bin/mpirun")
        self.environment = {"PATH": f"{prefix / 'bin'}:{os.environ['PATH']}"}
        if (prefix / "bin/impi_info").exists():
            # What Intel's vars.sh would set; its wheel has none.
            self.launcher = str(prefix / "bin/mpiexec.hydra")
            library = str(prefix / "lib")
            self.environment.update(
                I_MPI_ROOT=str(prefix), LD_LIBRARY_PATH=library, FI_PROVIDER_PATH=library
            )
        banner = output_of([self.launcher, "--version"], self.environment)
        for flavour, pattern in FLAVOURS.items():
            if version := re.search(pattern, banner):
                self.flavour, self.name = flavour, f"{flavour} {version[1]}"
                break
        else:
            raise ValueError(f"{self.launcher} is none of {', '.join(FLAVOURS)}")
        output_of([prefix / "bin/mpicc", *BUILD, "-DWITH_MPI", "-o", program], self.environment)

    def tuning(self, tcp: bool, crowded: bool) -> tuple[str, dict[str, str]]:
        """The launcher's flags and variables. host_bench pins itself, so no launcher may."""
        if self.flavour == "Open MPI":
            flags = "--allow-run-as-root --oversubscribe --bind-to none --mca pml ob1 --mca btl "
            shared = "vader" if int(self.name.split()[-1].split(".")[0]) < 5 else "sm"
            flags += "self,tcp --mca btl_tcp_if_include lo" if tcp else f"self,{shared}"
            return f"{flags} --mca mpi_yield_when_idle {int(crowded)}", {}
        fabric = {"FI_PROVIDER": "tcp", "FI_TCP_IFACE": "lo"}
        if self.flavour == "MPICH":
            network = {"MPIR_CVAR_NOLOCAL": "1", "MPIR_CVAR_CH4_NETMOD": "ofi", **fabric}
            return "-hosts 127.0.0.1", network if tcp else {}
        variables = {"I_MPI_PIN": "0", "I_MPI_FABRICS": "ofi" if tcp else "shm", **fabric}
        if tcp:
            # Or small collectives would still go through shared memory.
            variables["I_MPI_COLL_INTRANODE"] = "pt2pt"
        return "-hosts 127.0.0.1", {**variables, "I_MPI_THREAD_YIELD": "2" if crowded else "0"}


class Host:
    def __init__(
        self, allfold: Path, library: Path, prefixes: list[Path], seconds: float, folder: Path
    ) -> None:
        self.allfold, self.seconds = str(allfold), str(seconds)
        self.program, headers = str(folder / "host_bench"), SOURCES / "../../lib/nccl/include"
        (folder / "libnccl.so.2").symlink_to(library)
        output_of(["cc", *BUILD, "-I", headers, library, "-o", self.program])
        self.loader = {"LD_LIBRARY_PATH": str(folder), "CUDA_VISIBLE_DEVICES": ""}
        self.cpus = sorted(os.sched_getaffinity(0))
        models = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
        version = output_of([allfold, "--version"]).strip()
        self.description = f"{version} on {len(self.cpus)} CPUs ({(models or ['unknown'])[0]})"
        self.mpis = [Mpi(prefix, folder / f"mpi_bench{i}") for i, prefix in enumerate(prefixes)]
        if not prefixes and (mpirun := shutil.which("mpirun")):
            # Nobody asked for this one, and it may well be a runtime without headers.
            try:
                self.mpis.append(Mpi(Path(mpirun).parent.parent, folder / "mpi_bench"))
            except (OSError, ValueError) as error:
                print(f"Leaving out {mpirun}: {error}", file=sys.stderr)
        self.floor = str(folder / "floor")
        output_of(["cc", "-O2", "-pthread", "-o", self.floor, SOURCES / "floor.c"])
        probe = "import torch, torch.distributed as d; assert d.is_gloo_available(); "
        command = [sys.executable, "-c", probe + "print(torch.__version__)"]
        self.torch = subprocess.run(command, capture_output=True, text=True, check=False).stdout

    def obstacle(self, case: Case) -> str | None:
        if case.setting != "crowded" and case.ranks > len(self.cpus):
            return f"it needs {case.ranks} CPUs, and there are {len(self.cpus)}"
        if not any(contender.role == "peer" for contender in self.contenders(case)):
            return "there is no peer: give --mpi"
        return None

    def contenders(self, case: Case) -> list[Contender]:
        tcp, crowded = case.setting == "tcp", case.setting == "crowded"
        ranks, sizes = str(case.ranks), [str(size) for size in case.sizes]
        cores = ("taskset", "-c", ",".join(map(str, self.cpus[:2]))) if crowded else ()

        choices = {"BENCH_COLLECTIVE": case.collective, "BENCH_TYPE": case.type, "BENCH_INIT": "1"}
        choices.update({"BENCH_NO_PIN": "1"} if crowded else {})
        ours = {**choices, **self.loader, "BENCH_RANKS": ranks}
        ours.update(ALLFOLD_TRANSPORT="tcp" if tcp else "shm")
        ours.update({"BENCH_ALLOCATOR": "1"} if case.setting == "allocator" else {})
        command = (*cores, self.program, self.seconds, *sizes)
        contenders = [Contender("allfold", "ours", command, ours)]
        for mpi in self.mpis:
            flags, variables = mpi.tuning(tcp, crowded)
            launch = (*cores, mpi.launcher, *flags.split(), "-n", ranks)
            command = (*launch, str(mpi.program), self.seconds, *sizes)
            environment = {**mpi.environment, **variables, **choices}
            contenders.append(Contender(mpi.name, "peer", command, environment))
        if tcp and self.torch:
            launch = (self.allfold, "run", "-n", ranks, "--", sys.executable)
            script = (str(SOURCES / "gloo_bench.py"), case.collective, case.type, self.seconds)
            name, loopback = f"Gloo (torch {self.torch.strip()})", {"GLOO_SOCKET_IFNAME": "lo"}
            contenders.append(Contender(name, "peer", (*launch, *script, *sizes), loopback))
        if case.collective == "all-reduce" and not tcp and not crowded:
            contenders.append(Contender("floor", "floor", (self.floor, ranks, *sizes), {}))
        return contenders
