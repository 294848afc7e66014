"""The names under which vLLM finds our schedulers. Importing the classes this early would bind
them to vLLM's `Scheduler` before vllm-ascend has replaced it."""

from vllm.config import VllmConfig

_MODULE = "vllm_ascend_spec.speculation.scheduler.scheduler"

# Under an external launcher, the ranks' tuners would each follow their own clock.
SEVERAL_SCHEDULERS = "each rank of an external launcher has a scheduler of its own"


def has_several_schedulers(config: VllmConfig) -> bool:
    return config.parallel_config.distributed_executor_backend == "external_launcher"


def scheduler_name(
    config: VllmConfig, module: str = _MODULE, name: str = "SpeculationScheduler"
) -> str:
    """Returns a scheduler's full name, or that of its Async twin under asynchronous scheduling."""
    prefix = "Async" if config.scheduler_config.async_scheduling else ""
    return f"{module}.{prefix}{name}"


def is_foreign_scheduler(scheduler_cls: str | type | None) -> bool:
    """Tells whether the user or a platform has chosen a scheduler of their own."""
    return scheduler_cls is not None and not str(scheduler_cls).startswith("vllm_ascend_spec.")
