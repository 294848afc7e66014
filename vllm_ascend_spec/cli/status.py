"""Say whether a running server is speculating. Exits with 1 if it is not."""

import argparse
import json
from collections import defaultdict
from typing import Any

import requests
from prometheus_client.parser import text_string_to_metric_families

_TIMEOUT_SECONDS = 10


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("url", metavar="URL", help="the server, such as http://localhost:8000")


def _fetch(url: str) -> str:
    base = (url if "://" in url else f"http://{url}").strip().rstrip("/")
    address = base.removesuffix("/metrics").removesuffix("/v1") + "/metrics"
    try:
        response = requests.get(address, timeout=_TIMEOUT_SECONDS)
    except requests.RequestException as error:
        raise ValueError(
            f"{address} does not answer ({type(error).__name__}). Is the server up there?"
        ) from None
    if not response.ok or "vllm:" not in response.text:
        raise ValueError(
            f"{address} gave no vLLM metrics (HTTP {response.status_code}). Name the server's root."
        )
    return response.text


def summarize(metrics: str) -> dict[str, Any]:
    samples = defaultdict(list)
    for family in text_string_to_metric_families(metrics):
        for sample in family.samples:
            samples[sample.name].append(sample)

    def total(name: str) -> int:
        return int(sum(sample.value for sample in samples[f"{name}_total"]))

    def mean(name: str) -> float | None:
        values = [sample.value for sample in samples[f"ascend_spec:{name}"]]
        return round(sum(values) / len(values), 2) if values else None

    undrafted: dict[str, int] = defaultdict(int)
    for sample in samples["ascend_spec:undrafted_requests_total"]:
        undrafted[sample.labels["reason"]] += int(sample.value)
    ceilings, steps = samples["ascend_spec:max_draft_length"], total("ascend_spec:decode_steps")
    drafted, accepted = (total(f"vllm:spec_decode_num_{n}_tokens") for n in ("draft", "accepted"))
    if accepted:
        verdict = "Speculating."
    elif not ceilings and not samples["vllm:spec_decode_num_drafts_total"]:
        verdict = "Speculation is off. Start the server with --speculative-config."
    elif not steps and not drafted:
        verdict = "Speculation is on, but nothing has been decoded yet. Send a request first."
    else:
        verdict = "Speculation is on, but no draft was accepted. `vllm-ascend-spec bench` can help."
    return {
        "speculating": accepted > 0,
        "verdict": verdict,
        "method": ceilings[0].labels["method"] if ceilings else None,
        "draft_length": mean("draft_length"),
        "max_draft_length": mean("max_draft_length"),
        "drafted_tokens": drafted,
        "accepted_tokens": accepted,
        "tokens_a_step": round(total("ascend_spec:decode_tokens") / steps, 2) if steps else None,
        "estimated_speedup": mean("estimated_speedup"),
        "undrafted": dict(undrafted),
    }


def run(options: argparse.Namespace) -> int:
    summary = summarize(_fetch(options.url))
    if options.json:
        print(json.dumps(summary, indent=2))
    else:
        print(summary["verdict"])
        rows = {
            k: v for k, v in summary.items() if k not in ("speculating", "verdict", "undrafted")
        }
        rows |= {f"undrafted: {reason}": n for reason, n in summary["undrafted"].items() if n}
        for name, value in rows.items():
            if value is not None:
                print(f"  {name.replace('_', ' '):28}{value}")
    return 0 if summary["speculating"] else 1
