"""What can be compared, and the ratios that allfold aims for."""

from __future__ import annotations

import re
from dataclasses import dataclass

KIB, MIB = 1 << 10, 1 << 20
COLLECTIVES = (
    "all-reduce",
    "reduce",
    "broadcast",
    "all-gather",
    "reduce-scatter",
    "all-to-all",
    "send-receive",
)
TYPE_SIZES = {"float32": 4, "bfloat16": 2}
SMALL_SIZES = (8, KIB, 64 * KIB, MIB, 16 * MIB)


@dataclass(frozen=True)
class Setting:
    title: str
    mode: str
    sizes: tuple[int, ...]
    # For the usual numbers of ranks, each size's target in float32 all-reduce.
    targets: dict[int, tuple[float, ...]]


HOST_SIZES, GPU_SIZES = (*SMALL_SIZES, 128 * MIB), (*SMALL_SIZES, 256 * MIB)
SETTINGS = {
    "shm": Setting(
        "shared memory",
        "host",
        HOST_SIZES,
        {2: (2, 2, 1.05, 1.05, 1.5, 1.5), **dict.fromkeys((8, 16), (2, 2, 2, 2, 2.5, 2.5))},
    ),
    "allocator": Setting(
        "allfold's allocator", "host", HOST_SIZES, {2: (2, 2, 1.8, 1.8, 2.3, 2.3)}
    ),
    "tcp": Setting("TCP loopback", "host", HOST_SIZES, {2: (1.4, 1.4, 1.15, 1.15, 1.25, 1.25)}),
    "crowded": Setting("sharing 2 cores", "host", SMALL_SIZES, {8: (1.2,) * 5}),
    "mps": Setting(
        "one GPU, MPS",
        "gpu",
        GPU_SIZES,
        {
            2: (2.5, 2.5, 2.5, 1.7, 1.5, 1.1),
            **dict.fromkeys((4, 8), (1.7, 1.7, 1.7, 1.7, 1.6, 1.1)),
        },
    ),
    "registered": Setting(
        "one GPU, MPS, registered", "gpu", GPU_SIZES[3:], dict.fromkeys((2, 4, 8), (1.8,) * 3)
    ),
    "no-mps": Setting(
        "one GPU, no MPS", "gpu", GPU_SIZES, dict.fromkeys((2, 4), (10, 10, 10, 10, 5, 2))
    ),
}


@dataclass(frozen=True)
class Case:
    """One table of the report."""

    setting: str
    ranks: int
    collective: str
    type: str
    asked_sizes: tuple[int, ...]

    @property
    def title(self) -> str:
        return f"{self.type} {self.collective}, {self.ranks} ranks, {SETTINGS[self.setting].title}"

    def rounded(self, size: int) -> int:
        """Every program rounds a size down to whole elements for each rank, but not to none."""
        blocked = self.collective in ("all-gather", "reduce-scatter", "all-to-all")
        unit = TYPE_SIZES[self.type] * (self.ranks if blocked else 1)
        return max(size // unit, 1) * unit

    @property
    def sizes(self) -> list[int]:
        return sorted({self.rounded(size) for size in self.asked_sizes})

    def target(self, size: int) -> float:
        """Wherever no other ratio is set, the target is to be level with the best peer."""
        setting = SETTINGS[self.setting]
        if (self.collective, self.type) != ("all-reduce", "float32"):
            return 1
        return dict(zip(setting.sizes, setting.targets.get(self.ranks, ()))).get(size, 1)


def parse_rows(words: list[str], mode: str) -> list[tuple[str, int]]:
    """`mps:4` is one row, and `mps` is one for each of its usual numbers of ranks."""
    known = [name for name, setting in SETTINGS.items() if setting.mode == mode]
    rows = []
    for word in words or known:
        match = re.fullmatch(r"([a-z-]+)(?::(\d+))?", word)
        if not match or match[1] not in known or not 2 <= int(match[2] or 2) <= 64:
            raise ValueError(f"no {mode} row {word!r}: use {', '.join(known)}, each with :2 to :64")
        counts = [int(match[2])] if match[2] else list(SETTINGS[match[1]].targets)
        rows += [(match[1], ranks) for ranks in counts]
    return rows


def parse_size(text: str) -> int:
    match = re.fullmatch(r"(\d+(?:\.\d+)?)(?:([kmg])i?)?b?", text.lower())
    if not match:
        raise ValueError(f"write a size as 4096, 64K or 16M, not {text!r}")
    return int(float(match[1]) * {None: 1, "k": KIB, "m": MIB, "g": 1 << 30}[match[2]])


def size_text(size: int) -> str:
    for name, unit in (("GiB", 1 << 30), ("MiB", MIB), ("KiB", KIB)):
        if size % unit == 0:
            return f"{size // unit} {name}"
    return f"{size:,} B"
