"""Settings of the whole process, for the commands that own one."""

import ctypes
import gc
import platform

from inferstream.app.affinity import keep_threads_together
from inferstream.app.garbage import collect_when_large
from inferstream.app.huge_pages import use_huge_pages
from inferstream.config.tables import Config
from inferstream.schemas.units import MiB

_M_MXFAST, _M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_ARENA_MAX = 1, -1, -3, -8


def tune(config: Config, *, has_siblings: bool = False) -> None:
    """Call it once the libraries are imported."""
    # Other codecs work without the interpreter, on several cores.
    is_bound_by_python = all(model.task == "tensor" and not model.codec for model in config.models.values())
    if is_bound_by_python and not has_siblings:  # Siblings would pick the same core.
        keep_threads_together()
    use_huge_pages()
    # The hot path makes no cycles. Collections would only walk the libraries and each batch, over and over.
    gc.freeze()
    gc.set_threshold(100_000)
    collect_when_large(config.limits.memory)
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        # By default each large buffer is mapped, faulted in page by page and unmapped, which doubles an image's cost.
        mallopt(_M_MMAP_THRESHOLD, min(32 * MiB, config.limits.memory // 16))
        mallopt(_M_TRIM_THRESHOLD, min(64 * MiB, config.limits.memory // 8))
        # With one arena, what a thread frees is of use to the others, so that none keeps a peak of its own. But small
        # requests are a tenth slower if they share it with Kafka's threads.
        mallopt(_M_ARENA_MAX, 4 if is_bound_by_python else 1)
        # librdkafka frees small blocks by the thousand. Merging them later, once they have left the cache, costs more.
        mallopt(_M_MXFAST, 0)
