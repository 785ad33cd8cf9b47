"""How many CPUs this process can use, which in a container is often fewer than it sees."""

import functools
import math
import os
import re
import sys
from collections.abc import Iterator
from pathlib import Path


def usable() -> int:
    """The CPUs that this process may run on, within its quota."""
    cpus = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min(cpus or 1, quota() or sys.maxsize)


@functools.cache
def quota(root: str = "/") -> int | None:
    """How many CPUs' worth of time Linux allows this process, rounded up, if there is a limit."""
    shares = []
    for folder in _cpu_cgroups(Path(root)):
        for names in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):  # version 2, and 1
            words = " ".join(_read(folder / name) for name in names).split()
            if len(words) == 2 and all(map(str.isdecimal, words)):  # no limit is "max" or -1
                shares.append(math.ceil(int(words[0]) / int(words[1])))
    return min(shares, default=None)


def _cpu_cgroups(root: Path) -> Iterator[Path]:
    """The folders of this process's control groups and of those above them, whose limits bind."""
    groups = {}
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or "cpu" in controllers.split(","):
            groups["cgroup" if controllers else "cgroup2"] = Path(path)
    for line in _read(root / "proc/self/mountinfo").split("\n"):
        mount, _, source = line.partition(" - ")
        if group := groups.get(source.partition(" ")[0]):
            # In a container, what is mounted is often a branch of the host's tree.
            branch, mount_point = map(_unescaped, mount.split(" ")[3:5])
            inside = group.relative_to(branch) if group.is_relative_to(branch) else Path()
            yield from (root / mount_point.lstrip("/") / up for up in (inside, *inside.parents))


def _unescaped(field: str) -> str:
    return re.sub(r"\\([0-7]{3})", lambda octal: chr(int(octal[1], 8)), field)


def _read(path: Path) -> str:
    try:
        return os.fsdecode(path.read_bytes())
    except OSError:
        return ""
