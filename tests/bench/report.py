"""Collects the runs of each case, and writes them as Markdown and JSON."""

from __future__ import annotations

import json
import shlex
from dataclasses import dataclass, field
from statistics import median

from cases import Case, size_text
from contender import Contender, Outcome


@dataclass
class Series:
    """One contender's rounds in one case. The median counts. One failed round voids them all."""

    contender: Contender
    rounds: list[Outcome] = field(default_factory=list)

    @property
    def error(self) -> str | None:
        return next((outcome.error for outcome in self.rounds if outcome.error), None)

    @property
    def micros(self) -> dict[int, float]:
        if self.error or not self.rounds:
            return {}
        sizes = self.rounds[0].micros
        return {size: median(it.micros[size] for it in self.rounds) for size in sizes}

    @property
    def init_ms(self) -> float | None:
        times = [outcome.init_ms for outcome in self.rounds if outcome.init_ms is not None]
        return median(times) if times and not self.error else None


@dataclass
class Comparison:
    case: Case
    series: list[Series]

    @property
    def ratios(self) -> dict[int, float]:
        """The best peer's time over ours, at each size."""
        ours = next(it.micros for it in self.series if it.contender.role == "ours")
        peers = [it.micros for it in self.series if it.contender.role == "peer" and it.micros]
        return {size: min(peer[size] for peer in peers) / ours[size] for size in ours if peers}


def number(value: float | None) -> str:
    if value is None:
        return ""
    return f"{value:,.{0 if value >= 100 else 1 if value >= 10 else 2}f}"


def table(comparison: Comparison) -> list[str]:
    case, ratios = comparison.case, comparison.ratios
    rows = [
        ["µs", *map(size_text, case.sizes), "init, ms"],
        ["---", *["--:"] * (len(case.sizes) + 1)],
    ]
    for series in comparison.series:
        times = [number(series.micros.get(size)) or "failed" for size in case.sizes]
        rows.append([series.contender.name, *times, number(series.init_ms)])
    if ratios:
        marks = {size: "" if ratios[size] >= case.target(size) else " ✗" for size in case.sizes}
        rows.append(
            ["**ratio**", *(f"**{number(ratios[it])}**{marks[it]}" for it in case.sizes), ""]
        )
        rows.append(["target", *(f"{case.target(size):g}" for size in case.sizes), ""])
    lines = [f"### {case.title}", "", *(f"| {' | '.join(row)} |" for row in rows), ""]
    for series in comparison.series:
        if series.error:
            quoted = [f"    {line}" for line in series.error.splitlines()]
            lines += [f"{series.contender.name} failed:", "", *quoted, ""]
    return lines


def markdown(machine: str, comparisons: list[Comparison], skipped: list[str]) -> str:
    lines = [
        f"{machine}.",
        "A ratio is the best peer's time over allfold's; ✗ is below its target.",
        "",
    ]
    for comparison in comparisons:
        lines += table(comparison)
    return "\n".join(lines + [f"- Not run: {reason}." for reason in skipped]).rstrip() + "\n"


def to_json(machine: str, comparisons: list[Comparison], skipped: list[str]) -> str:
    cases = [
        {
            "setting": comparison.case.setting,
            "ranks": comparison.case.ranks,
            "collective": comparison.case.collective,
            "type": comparison.case.type,
            "ratios": comparison.ratios,
            "targets": {size: comparison.case.target(size) for size in comparison.case.sizes},
            "series": [
                {
                    "name": series.contender.name,
                    "role": series.contender.role,
                    "command": shlex.join(series.contender.command),
                    "environment": series.contender.environment,
                    "median_us": series.micros,
                    "rounds_us": [outcome.micros for outcome in series.rounds],
                    "init_ms": series.init_ms,
                    "error": series.error,
                }
                for series in comparison.series
            ],
        }
        for comparison in comparisons
    ]
    return json.dumps({"machine": machine, "cases": cases, "skipped": skipped}, indent=1) + "\n"
