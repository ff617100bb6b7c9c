"""Finding out whether a run gets GPUs, and sizing it for what it gets."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from distopt.api.prepare import Prepared
from distopt.profiles import Sizing
from distopt.runtime.local import check_memory, local_device
from distopt.runtime.session import open_cluster


@contextmanager
def sized(
    prepared: Prepared, notify: Callable[[str], None], kept: Sizing | None = None
) -> Iterator[Prepared]:
    """The run as it will be, with its cluster open. A resumed run has `kept` its first sizing."""
    job = prepared.job
    if job.request.actors == 0:
        device = local_device(job.request, notify)
        prepared = prepared.with_sizing(kept or prepared.sizing_for(device))
        check_memory(prepared.job.request, device)
        yield prepared
        return
    with open_cluster(job.address) as cluster:
        device = "cuda" if cluster.uses_gpus(job.request, notify) else "cpu"
        yield prepared.with_sizing(kept or prepared.sizing_for(device))
