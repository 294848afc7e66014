"""Carries our counts from the scheduler to the metrics."""

from collections.abc import Mapping
from typing import Any

_REPORT_PREFIX = "ascend_spec:"


def attach_report(scheduler_stats: Any, report: Mapping[str, int]) -> None:
    """The engine's statistics have no field for a plugin, so ours ride in a table of counts."""
    scheduler_stats.waiting_lora_adapters.update(
        {_REPORT_PREFIX + name: value for name, value in report.items()}
    )


def detach_report(scheduler_stats: Any) -> dict[str, int]:
    table = scheduler_stats.waiting_lora_adapters
    ours = [name for name in table if name.startswith(_REPORT_PREFIX)]
    return {name.removeprefix(_REPORT_PREFIX): table.pop(name) for name in ours}
