"""Carries our counts from the scheduler to the metrics."""

import json
from collections.abc import Mapping
from typing import Any

_REPORT_PREFIX = "ascend_spec:"


def attach_report(scheduler_stats: Any, report: Mapping[str, int]) -> None:
    """The engine's statistics have no field for a plugin, so ours ride as one key of a table.

    Not every front end runs our logger, which takes the key out again. So it is in a table that
    vLLM reads only by the keys that it knows, and its count is 0.
    """
    scheduler_stats.num_kv_fetch_reqs_by_stage[_REPORT_PREFIX + json.dumps(report)] = 0


def detach_report(scheduler_stats: Any) -> dict[str, int]:
    table = scheduler_stats.num_kv_fetch_reqs_by_stage
    if (key := next((key for key in table if key.startswith(_REPORT_PREFIX)), None)) is None:
        return {}
    del table[key]
    return json.loads(key.removeprefix(_REPORT_PREFIX))
