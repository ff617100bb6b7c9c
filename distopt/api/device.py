"""Finding out whether a run gets GPUs, and sizing it for what it gets."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

from distopt.api.prepare import Prepared
from distopt.profiles import Sizing
from distopt.runtime.local import check_memory, local_device
from distopt.runtime.session import open_cluster


@contextmanager
def sized(
    prepared: Prepared,
    notify: Callable[[str], None],
    kept: Sizing | None = None,
    on_wait: Callable[[], None] = lambda: None,
) -> Iterator[Prepared]:
    """The run as it will be, with its cluster open. A resumed run has `kept` its first sizing.

    `on_wait` is called often while GPUs are tried, and may raise to end that.
    """
    job = prepared.job
    with ExitStack() as stack:
        if job.request.actors == 0:
            device = local_device(job.request, notify)
        else:
            cluster = stack.enter_context(open_cluster(job.address))
            device = "cuda" if cluster.uses_gpus(job.request, notify, on_wait) else "cpu"
        prepared = prepared.with_sizing(kept or prepared.sizing_for(device))
        if job.request.actors == 0:
            check_memory(prepared.job.request, device)
        if kept and kept.device != prepared.sizing_for(device).device and not prepared.task.whole:
            notify(
                f"The run keeps the blocks and batches that were sized for device={kept.device}. "
                "For this device's, start a new run with weights=OUT/model.safetensors."
            )
        yield prepared
