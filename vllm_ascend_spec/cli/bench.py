"""Find which method and draft length are fastest, on your prompts and this device."""

import argparse
import json
import shlex
import sys
from dataclasses import asdict
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.table import Table

from vllm_ascend_spec.catalog.methods import ADAPTIVE_LENGTH, METHODS, Method
from vllm_ascend_spec.cli import measure
from vllm_ascend_spec.cli.measure import Result
from vllm_ascend_spec.cli.prompts import read_prompts
from vllm_ascend_spec.operators.limits import MOST_DRAFTS
from vllm_ascend_spec.selfcheck.isolation import run_isolated

_SAMPLE_PROMPTS = Path(__file__).with_name("sample_prompts.txt")
_LOOKUPS = [method.value for method in Method if not method.record.has_weights]
# A fixed length must beat the self-tuning one by more than noise to be recommended.
_CLEAR_LEAD = 1.05


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above 0")
    return int(text)


def _lengths(text: str) -> list[int]:
    lengths = sorted({_positive(part.strip()) for part in text.split(",")})
    if lengths[-1] > MOST_DRAFTS:
        raise argparse.ArgumentTypeError(f"a length is at most {MOST_DRAFTS}")
    return lengths


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL")
    add("--prompts", type=Path, default=_SAMPLE_PROMPTS, help="text, JSONL or Spec-Bench file")
    add("--drafter", action="append", default=[], help="a draft model or head; may be repeated")
    add("--methods", nargs="*", default=_LOOKUPS, metavar="METHOD",
        help="with no drafter: ngram and suffix (default), or a guest's mtp")  # fmt: skip
    add("--lengths", type=_lengths, default=[2, 4, 7], help="draft lengths (default: 2,4,7)")
    add("--limit", type=_positive, default=16, help="prompts to use, evenly spread (default: 16)")
    add("--max-tokens", type=_positive, default=128, help="of each reply (default: 128)")
    add("--concurrency", type=_positive, default=1, help="requests at once (default: 1)")
    add("--temperature", type=float, default=0.0, help="sampling is seeded (default: 0)")
    add("--dtype", default="auto")
    add("--max-model-len", type=_positive)
    add("--tensor-parallel-size", type=_positive, default=1)
    add("--plot", type=Path, default=Path("bench.png"), help="where to draw (default: bench.png)")


def _work(options: argparse.Namespace) -> measure.Work:
    prompts = read_prompts(options.prompts)
    count = min(len(prompts), options.limit)
    print(f"Using {count} of the {len(prompts)} prompts in {options.prompts}", file=sys.stderr)
    names = ("dtype", "max_model_len", "tensor_parallel_size")
    engine = {name: value for name in names if (value := getattr(options, name)) is not None}
    return measure.Work(
        options.model,
        [prompts[index * len(prompts) // count] for index in range(count)],
        options.max_tokens,
        options.temperature,
        engine | {"max_num_seqs": options.concurrency},
    )


def _result(method: str, spec: Any, run: measure.Measurement, plain: measure.Measurement) -> Result:
    tokens, plain_tokens = (sum(map(len, each.replies)) for each in (run, plain))
    decoded = tokens - len(run.replies)  # a reply's first token comes from its prefill
    if run.length is not None:
        spec = spec | {"num_speculative_tokens": run.length, ADAPTIVE_LENGTH: False}
    return Result(
        method,
        run.length,
        speedup=round((tokens / run.seconds) / (plain_tokens / plain.seconds), 2),
        tokens_a_second=round(tokens / run.seconds, 1),
        tokens_a_step=round(decoded / max(decoded - sum(run.accepted), 1), 2),
        acceptance_by_position=[
            round(hits / tries, 2)
            for hits, tries in zip(run.accepted, run.verified, strict=True)
            if tries
        ],
        outputs_matched=sum(a == b for a, b in zip(run.replies, plain.replies, strict=True)),
        speculative_config={"method": method} | spec,
    )


def recommend(results: list[Result]) -> Result | None:
    best = max(results, key=lambda r: r.speedup * (_CLEAR_LEAD if r.length is None else 1))
    return best if best.speedup > 1 else None


def run(options: argparse.Namespace) -> int:
    if not options.plot.parent.is_dir() or options.plot.suffix not in (".png", ".svg", ".pdf"):
        raise ValueError(f"Cannot draw to {options.plot}. Name a .png, .svg or .pdf in a folder.")
    work, longest = _work(options), options.lengths[-1]
    suggested = {name: method.record.suggested for name, method in METHODS.items()}
    specs = [{"method": name, **suggested.get(name, {})} for name in options.methods]
    specs += [{"model": drafter} for drafter in options.drafter]
    if not specs:
        raise ValueError("There is nothing to compare. Give --methods or --drafter.")
    resolved = run_isolated(measure.check_settings, work, specs, longest)

    (plain,) = run_isolated(measure.measure, work, None, [None], "plain decoding")
    results = []
    for spec, (method, ceiling, tunes) in zip(specs, resolved, strict=True):
        spec["num_speculative_tokens"] = ceiling
        lengths = sorted({min(length, ceiling) for length in options.lengths})
        if tunes:
            runs = run_isolated(measure.measure, work, spec, [*lengths, None], method)
        else:  # each length takes an engine of its own
            fixed = [(spec | {"num_speculative_tokens": length}, [length]) for length in lengths]
            runs = [run_isolated(measure.measure, work, *each, method)[0] for each in fixed]
        results += [_result(method, spec, each, plain) for each in runs]

    best, plain_speed = recommend(results), round(sum(map(len, plain.replies)) / plain.seconds, 1)
    if options.json:
        summary = {"model": work.model, "prompts": len(work.prompts), "plot": str(options.plot)}
        summary |= {"plain_tokens_a_second": plain_speed, "results": list(map(asdict, results))}
        print(json.dumps(summary | {"recommended": best and best.speculative_config}, indent=2))
    else:
        _print(results, best, plain_speed, len(work.prompts), options.plot)
    from vllm_ascend_spec.cli.plot import draw

    draw(results, work.model, options.plot)
    return 0


def _print(
    results: list[Result], best: Result | None, plain: float, prompts: int, plot: Path
) -> None:
    headings = ("Method", "Length", "Speed-up", "Tokens/s", "Tokens/step", "Matched")
    table = Table(*headings, "Accepted by position, %", box=None)
    table.add_row("plain", "", "1.00", str(plain), "1.00")
    for r in results:
        table.add_row(
            *(r.method, str(r.length or "auto"), f"{r.speedup:.2f}", str(r.tokens_a_second)),
            *(f"{r.tokens_a_step:.2f}", f"{r.outputs_matched}/{prompts}"),
            " ".join(f"{100 * rate:.0f}" for rate in r.acceptance_by_position),
        )
    Console(width=110).print(table)
    if any(r.outputs_matched < prompts for r in results):
        print(
            "\nSome replies differ from plain decoding's. In 16 bits, rounding can flip a near tie."
        )
    print(f"\nPlot: {plot}")
    if best is None:
        print("No method beat plain decoding on these prompts. Serve without speculation.")
    else:
        print(f"Fastest: {best.method}, {best.speedup:.2f} times plain decoding. Serve with:")
        print(f"--speculative-config {shlex.quote(json.dumps(best.speculative_config))}")
