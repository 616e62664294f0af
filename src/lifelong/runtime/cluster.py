"""Remote execution on Ray. The workers must have lifelong installed."""

import os
import site
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from lifelong.errors import LifelongError, ResourceError, require_extra

_MAX_RETRIES = 3
_TASKS_PER_GPU = 4


def _run_task[T](thread_count: int, environment: dict[str, str], function: Callable[..., T], *arguments: Any) -> T:
    import torch

    os.environ.update(environment)
    torch.set_num_threads(thread_count)
    return function(*arguments)


class Cluster:
    """A connected Ray cluster. Each task uses this process's thread count, because that affects rounding."""

    def __init__(self, environment: dict[str, str]) -> None:
        import ray
        import torch

        self.environment, resources = environment, ray.cluster_resources()
        max_cpu_count = max(int(node["Resources"].get("CPU", 1)) for node in ray.nodes())
        self.thread_count, self.gpu_count = min(torch.get_num_threads(), max_cpu_count), int(resources.get("GPU", 0))
        self.worker_count = max(1, int(resources.get("CPU", 1) // self.thread_count))
        if self.gpu_count:
            self.worker_count = min(self.worker_count, _TASKS_PER_GPU * self.gpu_count)

    def map[T](
        self, function: Callable[..., T], tasks: Iterable[tuple[Any, ...]], share_gpus: bool = True
    ) -> Iterator[T]:
        """Yield `function(*arguments)` for each task in order, with a bounded number of tasks pending.

        Without `share_gpus`, each task reserves a whole GPU.
        """
        import ray

        gpus_per_task = min(self.gpu_count, 1 / _TASKS_PER_GPU if share_gpus else 1)
        remote = ray.remote(num_cpus=self.thread_count, num_gpus=gpus_per_task, max_retries=_MAX_RETRIES)(_run_task)
        pending: deque[Any] = deque()
        try:
            for arguments in tasks:
                pending.append(remote.remote(self.thread_count, self.environment, function, *arguments))
                if len(pending) > 2 * self.worker_count:
                    yield ray.get(pending.popleft())
            while pending:
                yield ray.get(pending.popleft())
        except ray.exceptions.RayTaskError as error:
            raise error.cause if isinstance(error.cause, LifelongError) else error from None
        except (ray.exceptions.WorkerCrashedError, ray.exceptions.OutOfMemoryError):
            raise ResourceError(
                f"A Ray worker crashed {_MAX_RETRIES + 1} times on the same task. It may need more memory."
            ) from None
        finally:
            for task in pending:
                ray.cancel(task)


active_cluster: ContextVar[Cluster | None] = ContextVar("cluster", default=None)
"""Set by `on_ray`. Only the `Learner` and the benchmark runner read it."""


def _start_local_instance(stack: ExitStack) -> dict[str, str]:
    """Start Ray on loopback with no outside connection, and return the variables that its workers must restore."""
    # Even with usage reporting off, Ray queries the cloud providers' metadata addresses unless this file exists.
    temporary_home = stack.enter_context(TemporaryDirectory())
    Path(temporary_home, "ray_bootstrap_config.yaml").write_text("{}")
    overrides = {
        "HOME": temporary_home,
        "PYTHONUSERBASE": site.getuserbase(),
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # restricts Ray to loopback on every operating system
    }
    original_environment = dict(os.environ)
    try:
        os.environ.update(overrides)
        import ray

        ray.init("local", include_dashboard=False, logging_level="error", _node_ip_address="127.0.0.1")
    finally:
        for name in overrides.keys() - original_environment.keys():
            del os.environ[name]
        os.environ.update(original_environment)
    return {"HOME": str(Path.home())}


@contextmanager
def on_ray(address: str | None = None) -> Iterator[None]:
    """Distribute `analytic` learning and benchmark runs over Ray workers inside the block.

    Args:
        address: The cluster to connect to. The default is `RAY_ADDRESS`, then a cluster that this process is already
            connected to, then a local instance that stops at the end of the block.

    Raises:
        ResourceError: Ray is not installed, or the cluster cannot be reached.
    """
    require_extra("ray", "ray")
    address, environment = address or os.environ.get("RAY_ADDRESS"), {}
    is_connected = "ray" in sys.modules and sys.modules["ray"].is_initialized()
    with ExitStack() as stack:
        if not is_connected and address in (None, "local"):
            environment = _start_local_instance(stack)
        import ray

        if not ray.is_initialized():
            try:
                ray.init(address, logging_level="error")
            except (ConnectionError, ValueError) as error:
                raise ResourceError(f'Cannot connect to the Ray cluster at "{address}": {error}') from None
        if not is_connected:
            stack.callback(ray.shutdown)
        stack.callback(active_cluster.reset, active_cluster.set(Cluster(environment)))
        yield
