"""Carries our counts from the scheduler to the metrics."""

import json
from collections.abc import Mapping
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from vllm.v1.metrics.stats import SchedulerStats

_REPORT_PREFIX = "ascend_spec:"


def attach_report(scheduler_stats: "SchedulerStats", report: Mapping[str, int]) -> None:
    """Stores the report in vLLM's statistics, as JSON in one key of a dict.

    `SchedulerStats` has no field for a plugin. Not every front end runs our logger, which takes the
    key out again. So the key is in a dict that vLLM reads only by the keys that it knows, and its
    count is 0.
    """
    scheduler_stats.num_kv_fetch_reqs_by_stage[_REPORT_PREFIX + json.dumps(report)] = 0


def detach_report(scheduler_stats: "SchedulerStats") -> dict[str, int]:
    """Removes and returns what `attach_report` stored. Returns an empty dict if there is none."""
    table = scheduler_stats.num_kv_fetch_reqs_by_stage
    if (key := next((key for key in table if key.startswith(_REPORT_PREFIX)), None)) is None:
        return {}
    del table[key]
    return json.loads(key.removeprefix(_REPORT_PREFIX))
