"""Say whether a running server is speculating, or set its ceiling. Exits with 1 if it is not."""

import argparse
import json
import math
import sys
import time
from collections import defaultdict
from typing import Any

from prometheus_client.parser import text_string_to_metric_families
from prometheus_client.samples import Sample

from vllm_ascend_spec import environment
from vllm_ascend_spec.tools.status.server import Server

_RESTORE = "restore"
_LONGEST_WINDOW = 24 * 3600  # seconds


def _parse_window(text: str) -> float:
    if not 0 < float(text) <= _LONGEST_WINDOW:
        raise argparse.ArgumentTypeError("give seconds above 0, and at most a day's")
    return float(text)


def _parse_ceiling(text: str) -> str:
    if not text.isdecimal() and text != _RESTORE:
        raise argparse.ArgumentTypeError(f"give a whole number, or `{_RESTORE}`")
    return text


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("url", metavar="URL", help="the server, such as http://localhost:8000")
    parser.add_argument("--api-key", help="(default: VLLM_API_KEY, which `ps` does not show)")
    add = parser.add_mutually_exclusive_group().add_argument
    add(
        "--window", type=_parse_window, metavar="SECONDS", help="watch so long, and judge only that"
    )
    add(
        "--ceiling",
        type=_parse_ceiling,
        metavar="N",
        help=f"the most draft tokens a step, or `{_RESTORE}`",
    )


def _parse_metrics(metrics: str) -> dict[str, list[Sample]]:
    """Returns the samples by name. A name that the server does not publish has an empty list."""
    samples = defaultdict(list)
    try:
        for family in text_string_to_metric_families(metrics):
            for sample in family.samples:
                samples[sample.name].append(sample)
    except (ValueError, IndexError) as error:
        raise ValueError(f"The metrics are not in Prometheus's format ({error!r:.99}).") from None
    for name, found in samples.items():
        ours = name.startswith(("ascend_spec:", "vllm:spec_decode"))
        if ours and not math.isfinite(value := sum(sample.value for sample in found)):
            raise ValueError(f"The server's {name} is {value}. Restart it, or ask it directly.")
    return samples


def summarize(metrics: str, earlier: str = "") -> dict[str, Any]:
    """Returns the fields of `status --json`, from the text of /metrics.

    Counts cover the server's whole life, or only the time since the `earlier` metrics were read.
    """
    samples, before = _parse_metrics(metrics), _parse_metrics(earlier)

    def increase(name: str, **labels: str) -> float:
        """Returns how much a counter grew, summed over the series that have these labels."""
        now, then = (
            sum(s.value for s in each[f"{name}_total"] if labels.items() <= s.labels.items())
            for each in (samples, before)
        )
        if now < then:
            raise ValueError("The server restarted within the window. Ask again.")
        return now - then

    def total(name: str, **labels: str) -> int:
        return int(increase(name, **labels))

    def label_values(label: str, name: str) -> list[str]:
        return sorted({sample.labels.get(label, "") for sample in samples[f"{name}_total"]})

    def mean(name: str) -> float | None:
        """Returns the mean of one of our gauges over the engines, or None if it is absent."""
        values = [sample.value for sample in samples[f"ascend_spec:{name}"]]
        return round(sum(values) / len(values), 2) if values else None

    undrafted = "ascend_spec:undrafted_requests"
    decode_seconds = increase("ascend_spec:estimated_decode_seconds")
    plain_seconds = increase("ascend_spec:estimated_plain_seconds")
    max_lengths = samples["ascend_spec:max_draft_length"]
    steps = total("ascend_spec:decode_steps")
    drafted = total("vllm:spec_decode_num_draft_tokens")
    accepted = total("vllm:spec_decode_num_accepted_tokens")
    when = "in this window" if earlier else "yet"
    steered_off = mean("ceiling") == 0
    if steered_off:
        verdict = f"Speculation is steered off. `status --ceiling {_RESTORE}` turns it on again."
    elif accepted:
        verdict = "Speculating."
    elif not max_lengths and not samples["vllm:spec_decode_num_drafts_total"]:
        verdict = "Speculation is off. Start the server with --speculative-config."
    elif not steps and not drafted:
        verdict = f"Speculation is on, but nothing has been decoded {when}. Send a request first."
    else:
        verdict = "Speculation is on, but no draft was accepted. `vllm-ascend-spec bench` can help."
    return {
        "speculating": accepted > 0 and not steered_off,
        "verdict": verdict,
        "method": max_lengths[0].labels.get("method") if max_lengths else None,
        "draft_length": mean("draft_length"),
        "ceiling": mean("ceiling"),
        "max_draft_length": mean("max_draft_length"),
        "drafted_tokens": drafted,
        "accepted_tokens": accepted,
        "sources": {
            source: {
                "drafted_tokens": total("ascend_spec:drafts", source=source),
                "accepted_tokens": total("ascend_spec:accepted_drafts", source=source),
            }
            for source in label_values("source", "ascend_spec:drafts")
        },
        "tokens_a_step": round(total("ascend_spec:decode_tokens") / steps, 2) if steps else None,
        "estimated_speedup": round(plain_seconds / decode_seconds, 2) if decode_seconds else None,
        "decode_steps": steps,
        "undrafted": {
            each: total(undrafted, reason=each) for each in label_values("reason", undrafted)
        },
    }


def _print_summary(summary: dict[str, Any]) -> None:
    print(summary["verdict"])
    rows: dict[str, Any] = {}
    for name, value in summary.items():
        if name == "sources":
            for source, counts in value.items():
                # The method has a row even if it drafted nothing. Otherwise a reader would take
                # the draft tokens of a lookup or a prediction for the method's.
                if source == "method" or counts["drafted_tokens"]:
                    label = f"  from {summary['method'] if source == 'method' else source}"
                    rows[label] = "{accepted_tokens} of {drafted_tokens}".format(**counts)
        elif name == "undrafted":
            for reason, steps in value.items():
                if steps:
                    rows[f"  with no drafts, {reason.replace('_', ' ')}"] = f"{steps} steps"
        elif name == "decode_steps":
            rows["decode steps"] = f"{value}, counted once for each request in them"
        elif name not in ("verdict", "speculating") and value is not None:
            rows[name.replace("_", " ")] = value
    for label, value in rows.items():
        print(f"  {label:36}{value}")


def run(options: argparse.Namespace) -> int:
    server = Server(options.url, options.api_key or environment.read("VLLM_API_KEY"))
    if options.ceiling is not None:
        answer = server.set_ceiling(None if options.ceiling == _RESTORE else int(options.ceiling))
        template = "The ceiling is {ceiling} of {max_draft_length}, on {count} engine(s)."
        count = len(answer["engines"])
        if options.json:
            print(json.dumps(answer, indent=2))
        else:
            print(template.format(count=count, **answer))
        return 0
    earlier = server.metrics() if options.window else ""
    if options.window:
        print(f"Watching for {options.window:g} s", file=sys.stderr)
        time.sleep(options.window)
    summary = summarize(server.metrics(), earlier)
    if options.json:
        print(json.dumps(summary | {"window_seconds": options.window}, indent=2))
    else:
        _print_summary(summary)
    return 0 if summary["speculating"] else 1
