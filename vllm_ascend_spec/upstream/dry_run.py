"""Lets vLLM resolve a job's configuration on a machine that is no part of the job."""

import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from vllm_ascend_spec.upstream.attributes import temporarily

_FIRST_PORT = 29500  # Nothing listens on it, or on the ports after it.


@contextmanager
def away_from_the_job() -> Iterator[None]:
    """Keeps vLLM's resolution of a configuration from asking this machine about the job's.

    vLLM has no dry run. While it resolves its flags, it binds ports to find free ones, connects a
    socket to find its address, reads a launcher's rank and counts the GPUs. It also imports vLLM
    again in a new process for each model class, to keep the device closed for workers that it may
    fork. vLLM and its platforms set variables too, which are restored when the block ends.
    """
    from vllm.config import parallel
    from vllm.model_executor.models import registry
    from vllm.platforms import current_platform

    def unbound_ports(count: int) -> list[int]:
        return list(range(_FIRST_PORT, _FIRST_PORT + count))

    with ExitStack() as stack:
        stack.callback(_restore_variables, dict(os.environ))
        os.environ["VLLM_HOST_IP"] = os.environ.get("VLLM_HOST_IP") or "127.0.0.1"
        os.environ.setdefault("RANK", "0")
        stack.enter_context(temporarily(parallel, get_open_ports_list=unbound_ports))
        stack.enter_context(temporarily(registry, _run_in_subprocess=lambda inspect: inspect()))
        if current_platform.is_cuda():
            stack.enter_context(temporarily(current_platform, device_count=lambda: sys.maxsize))
        yield


def _restore_variables(variables: dict[str, str]) -> None:
    for name in os.environ.keys() - variables.keys():
        del os.environ[name]
    os.environ.update(variables)
