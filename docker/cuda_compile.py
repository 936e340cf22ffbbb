#!/usr/bin/env python3
"""Compile header-free CUDA C++ to PTX with one toolchain's compiler: NVRTC, or clang.

Neither may fuse a multiply with an add or flush a subnormal, since GPU and CPU must give the same
bits. The PTX holds no path, so it does not depend on where the source lies.
"""

import argparse
import ctypes
import os
import subprocess
import sys
from pathlib import Path


def with_clang(clang: Path, source: Path, sm: int, ptx_isa: str) -> bytes:
    """Compile at a stated PTX level. clang needs no CUDA toolkit for that."""
    command = [
        str(clang), "-x", "cuda", "--cuda-device-only", "-nocudainc", "-nocudalib", "-nostdinc",
        "--cuda-path=/nonexistent", "-Wno-unknown-cuda-version",
        f"--cuda-gpu-arch=sm_{sm}", f"--cuda-feature=+ptx{ptx_isa.replace('.', '')}",
        "-std=c++11", "-O3", "-ffp-contract=off", "-fno-verbose-asm", "-Wall", "-Werror",
        "-fuse-cuid=none", "-S", "-o", "-", source.name,
    ]  # fmt: skip
    done = subprocess.run(command, cwd=source.parent, stdout=subprocess.PIPE, check=False)
    if done.returncode:
        sys.exit(f"{clang} could not compile {source}")
    return done.stdout


def with_nvrtc(folder: Path, source: Path, sm: int) -> bytes:
    """Compile at the PTX level of the NVRTC in `folder`."""
    # NVRTC opens its built-ins by bare name, and the loader reads its path only at the start.
    if os.environ.get("LD_LIBRARY_PATH") != str(folder):
        os.environ["LD_LIBRARY_PATH"] = str(folder)
        os.execv(sys.executable, [sys.executable, *sys.argv])
    nvrtc = ctypes.CDLL(str(min(folder.glob("libnvrtc.so.*"))))
    program = ctypes.c_void_p()

    def strings(items: list[bytes]) -> ctypes.Array[ctypes.c_char_p]:
        return (ctypes.c_char_p * len(items))(*items)

    def fetch(what: str) -> bytes:
        size = ctypes.c_size_t()
        getattr(nvrtc, f"nvrtcGet{what}Size")(program, ctypes.byref(size))
        text = ctypes.create_string_buffer(size.value)
        getattr(nvrtc, f"nvrtcGet{what}")(program, text)
        return text.value

    headers = sorted(source.parent.glob("*.cuh"))
    contents = strings([header.read_bytes() for header in headers])
    names = strings([header.name.encode() for header in headers])
    options = [
        f"--gpu-architecture=compute_{sm}".encode(),
        b"--std=c++11",
        b"--fmad=false",
        b"--ftz=false",
    ]
    status = nvrtc.nvrtcCreateProgram(
        ctypes.byref(program),
        source.read_bytes(),
        source.name.encode(),
        len(headers),
        contents,
        names,
    ) or nvrtc.nvrtcCompileProgram(program, len(options), strings(options))
    if status:
        sys.exit(f"{fetch('ProgramLog').decode()}\nNVRTC in {folder} failed with status {status}")
    return fetch("PTX")


def main() -> None:
    """Run the command line."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("toolchain", type=Path, help="a folder that toolchain.py installed")
    parser.add_argument("source", type=Path)
    parser.add_argument("output", type=Path)
    parser.add_argument(
        "--sm", type=int, required=True, help="the oldest GPU architecture to run on"
    )
    parser.add_argument("--ptx-isa", help="the PTX level that the output must have")
    arguments = parser.parse_args()
    toolchain, level = arguments.toolchain.absolute(), arguments.ptx_isa

    if any(toolchain.glob("lib/libnvrtc.so.*")):
        ptx = with_nvrtc(toolchain / "lib", arguments.source, arguments.sm)
    elif level and (clang := min(toolchain.glob("bin/clang-[0-9]*"), default=None)):
        ptx = with_clang(clang, arguments.source, arguments.sm, level)
    else:
        parser.error(f"{toolchain} must hold NVRTC, or clang with --ptx-isa given")
    if level and f".version {level}".encode() not in ptx.splitlines():
        sys.exit(f"the compiler in {toolchain} did not write PTX ISA {level}")
    arguments.output.write_bytes(ptx)


if __name__ == "__main__":
    main()
