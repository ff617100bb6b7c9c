"""The limits that Linux's control groups put on this process: a container's, or a Slurm job's."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

ROOT = Path("/sys/fs/cgroup")
MEMBERSHIP = Path("/proc/self/cgroup")

_MEMORY_FILES = (
    ("memory.max", "memory.current", ""),
    ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
)
"""In versions 2 and 1: the limit, the usage, and the prefix of a whole subtree's statistics."""


def cpu_quotas() -> Iterator[float]:
    """In cores, for each group with a quota."""
    for group in _groups("cpu"):
        for names in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
            with suppress(OSError, ValueError):  # the other version's file, or "max"
                words = [word for name in names for word in (group / name).read_text().split()]
                quota, period = map(int, words)
                if quota > 0:
                    yield quota / period


def memory_limits() -> Iterator[tuple[int, int]]:
    """For each group with a limit: the limit, and the bytes left. Cached files can give way."""
    for group in _groups("memory"):
        for limit_file, usage_file, prefix in _MEMORY_FILES:
            with suppress(OSError, ValueError):
                limit, used = (int((group / name).read_text()) for name in (limit_file, usage_file))
                stat = dict(map(str.split, (group / "memory.stat").read_text().splitlines()))
                cached = sum(
                    int(stat.get(f"{prefix}{it}_file", 0)) for it in ("active", "inactive")
                )
                yield limit, max(0, limit - used + cached)


def _groups(controller: str) -> Iterator[Path]:
    """The process's group and those above it. A container may see only the top folder."""
    with suppress(OSError):
        for line in MEMBERSHIP.read_text().splitlines():
            _, controllers, name = line.split(":", 2)
            if not controllers or controller in controllers.split(","):
                top, path = ROOT / controller if controllers else ROOT, Path(name.lstrip("/"))
                yield from (top / each for each in (path, *path.parents))
