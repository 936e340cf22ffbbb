"""Adds the compiled files to the wheel.

`cargo xtask release` has them ready and names them in WHEEL_CONTENTS. Under `pip install` from
source they are built here, for this machine, and laid out by the same code.
"""

import contextlib
import os
import platform
import shutil
import subprocess
import tempfile
from importlib import metadata
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class CompiledFiles(BuildHookInterface[Any]):
    """The command, the library, its headers and the extension module."""

    def dependencies(self) -> list[str]:
        """The CUDA compilers, unless the kernels' machine code is given or not wanted."""
        if "WHEEL_CONTENTS" in os.environ or "ALLFOLD_KERNEL_IMAGES" in os.environ:
            return []
        pins = [pin for pins in self.config["compilers"].values() for pin in pins]
        return [f"{pin}; platform_machine in 'x86_64 aarch64'" for pin in pins]

    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        """Runs before the wheel is written."""
        if version == "editable":
            raise RuntimeError(
                "allfold has no editable install: run `pip install .` after each change"
            )
        self.scratch = tempfile.TemporaryDirectory()
        contents = os.environ.get("WHEEL_CONTENTS") or self.compile(Path(self.scratch.name))
        system = os.environ.get("WHEEL_PLATFORM") or f"linux_{platform.machine()}"
        oldest_python = self.metadata.core.requires_python.lstrip(">=").replace(".", "")
        self.place(Path(contents), build_data)
        build_data.update(pure_python=False, tag=f"cp{oldest_python}-abi3-{system}")

    def place(self, contents: Path, build_data: dict[str, Any]) -> None:
        """Sends `share/` to where installers and auditors look, and the rest into the package."""
        share = contents / "share"
        dist_info = f"allfold-{self.metadata.version}.dist-info"
        for part in sorted(contents.iterdir()):
            if part != share:
                build_data["force_include"][str(part)] = f"allfold/{part.name}"
        for part in sorted(share.iterdir()):
            if part.name != "doc":
                build_data["shared_data"][str(part)] = f"share/{part.name}"
        for file in sorted(share.glob("doc/allfold/*")):
            folder = "sboms" if file.name.endswith(".cdx.json") else "licenses"
            build_data["force_include"][str(file)] = f"{dist_info}/{folder}/{file.name}"

    def compile(self, folder: Path) -> str:
        """Builds within `folder`, and returns where the files are."""
        if not shutil.which("cargo"):
            raise RuntimeError(
                "building allfold from source needs Rust: put cargo on PATH, or use a wheel"
            )
        command = ["cargo", "xtask", "stage", "--wheel", str(folder / "contents")]
        # Without build isolation they may be missing, and the command then installs its own.
        with contextlib.suppress(metadata.PackageNotFoundError):
            command += ["--compilers", str(self.link_compilers(folder / "compilers"))]
        subprocess.run(command, cwd=self.root, check=True)
        return str(folder / "contents")

    def link_compilers(self, folder: Path) -> Path:
        """Gives the installed compilers the layout of toolchains in `folder`, and returns it."""
        for toolchain, pins in self.config["compilers"].items():
            for name, version in (pin.split("==") for pin in pins):
                if metadata.version(name) != version:
                    raise metadata.PackageNotFoundError(name)
                for file in metadata.files(name) or []:
                    if file.parent.name in ("bin", "lib") and file.suffix != ".py":
                        link = folder / toolchain / file.parent.name / file.name
                        link.parent.mkdir(parents=True, exist_ok=True)
                        link.symlink_to(file.locate())
        return folder
