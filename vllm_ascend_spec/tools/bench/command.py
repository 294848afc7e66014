"""Find which method and draft length are fastest, on your prompts and this device."""

import argparse
import hashlib
import json
import sys
import tempfile
import textwrap
from functools import partial
from pathlib import Path
from typing import Any

from vllm_ascend_spec.ascend.limits import MAX_DRAFT_TOKENS
from vllm_ascend_spec.environment import tidy
from vllm_ascend_spec.speculation.catalog import DRAFT_VOCABULARY, METHODS, WITH_LOOKUP, Method
from vllm_ascend_spec.tools.bench import kinds, labels, report
from vllm_ascend_spec.tools.bench.comparison import Comparison
from vllm_ascend_spec.tools.bench.progress import Progress
from vllm_ascend_spec.tools.bench.prompts import Prompt, read_files
from vllm_ascend_spec.tools.bench.tables import show
from vllm_ascend_spec.tools.bench.text import printable

_SAMPLE_PROMPTS = Path(__file__).with_name("sample_prompts.txt")
_LOOKUP_METHODS = [method.value for method in Method if not method.record.has_weights]
_EXTRAS = [WITH_LOOKUP, DRAFT_VOCABULARY]
_SAMPLING_FLAGS = {"top_p": float, "top_k": int, "min_p": float}
_SAMPLING_FLAGS |= {f"{kind}_penalty": float for kind in ("repetition", "presence", "frequency")}
_INTERRUPTED = 130  # the exit status after Ctrl-C


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above 0")
    return int(text)


def _lengths(text: str) -> list[int]:
    lengths = sorted({_positive(part.strip()) for part in text.split(",")})
    if lengths[-1] > MAX_DRAFT_TOKENS:
        raise argparse.ArgumentTypeError(f"a length is at most {MAX_DRAFT_TOKENS}")
    return lengths


def _settings(text: str) -> dict[str, Any]:
    try:
        return dict(json.loads(tidy(text)))
    except (ValueError, TypeError, RecursionError) as error:
        raise argparse.ArgumentTypeError(f"it is not a JSON object ({error})") from None


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "Any other flag is `vllm serve`'s own, such as --dtype or -tp, after MODEL."
    add = parser.add_argument
    add("model", metavar="MODEL")
    add("--plot", type=Path, default=Path("bench.png"), help="where to draw (default: bench.png)")
    add("--rounds", type=_positive, default=4, help="more narrow the spread (default: 4)")
    add = parser.add_argument_group("set-ups").add_argument
    add("--methods", nargs="*", metavar="METHOD",
        help="any with no drafter; `plain` is a control (default: ngram suffix)")  # fmt: skip
    add("--drafter", action="append", default=[], help="a draft model or head; may be repeated")
    add("--speculative-config", type=_settings, action="append", default=[], metavar="JSON",
        help="may be repeated. One that gives its length is tried as it is")  # fmt: skip
    add("--lengths", type=_lengths, default=[2, 4, 7], help="draft lengths (default: 2,4,7)")
    add("--extras", nargs="*", choices=_EXTRAS, default=_EXTRAS,
        help="settings to try adding to each drafter (default: both)")  # fmt: skip
    add = parser.add_argument_group("load").add_argument
    add("--prompts", type=Path, action="append", metavar="FILE",
        help="text, JSONL or Spec-Bench file; may be repeated")  # fmt: skip
    add("--kind-field", metavar="KEY",
        help="the key that labels a record, such as metadata.route (default: "
        f"{', '.join(labels.LABEL_KEYS)})")  # fmt: skip
    add(
        "--limit",
        type=_positive,
        default=16,
        help="prompts to use, evenly spread (default: 16)",
    )
    add(
        "--max-tokens",
        type=_positive,
        default=128,
        help="of each reply, unless its record gives one (default: 128)",
    )
    add("--concurrency", type=_positive, default=1, help="requests kept open (default: 1)")
    add("--temperature", type=float, default=0.0, help="(default: 0)")
    for name, kind in _SAMPLING_FLAGS.items():
        add("--" + name.replace("_", "-"), type=kind, help="(default: the model's, as when served)")
    add("--ignore-eos", action="store_true", help="every reply has --max-tokens")
    add("--unseeded", action="store_true", help="sample with no seed, so that no replies match")


def _split_prompts(options: argparse.Namespace) -> tuple[list[Prompt], list[Prompt]]:
    """Returns the prompts to time, and those that `--limit` left out."""
    paths = options.prompts or [_SAMPLE_PROMPTS]
    prompts = read_files(paths, options.kind_field)
    timed = kinds.pick_evenly(prompts, options.limit)
    note = f"Using {len(timed)} of the {len(prompts)} prompts in {', '.join(map(str, paths))}"
    if predicted := sum(bool(prompt.prediction) for prompt in timed):
        note += f", {predicted} with a prediction"
    missing, enough = kinds.left_out(prompts, timed)
    if missing:
        named = textwrap.shorten(", ".join(missing), 200)
        note += f". These kinds are too rare to be among them: {named}. --limit={enough} has all."
    print(printable(note), file=sys.stderr)
    return timed, [prompt for prompt in prompts if prompt not in timed]


def _speculative_configs(options: argparse.Namespace) -> list[dict[str, Any]]:
    """Returns one config for each of `--methods`, `--drafter` and `--speculative-config`."""
    names = options.methods
    if names is None:
        names = [] if options.speculative_config else _LOOKUP_METHODS
    suggested = {name: method.record.suggested for name, method in METHODS.items()}
    specs = [{"method": name, **suggested.get(name, {})} for name in names]
    specs += [{"model": drafter} for drafter in options.drafter] + options.speculative_config
    if not specs:
        raise ValueError("There is nothing to compare. Give --methods or --drafter.")
    return specs


def run(options: argparse.Namespace) -> int:
    if not options.plot.parent.is_dir() or options.plot.suffix not in (".png", ".svg", ".pdf"):
        raise ValueError(f"Cannot draw to {options.plot}. Name a .png, .svg or .pdf in a folder.")
    names = ("max_tokens", "temperature", "ignore_eos", *_SAMPLING_FLAGS)
    sampling = {name: value for name in names if (value := getattr(options, name)) is not None}
    sampling["seed"] = None if options.unseeded else 0
    timed, spare = _split_prompts(options)
    with tempfile.TemporaryDirectory() as folder:
        comparison = Comparison(
            model=options.model,
            flags=options.engine_flags,
            prompts=timed,
            sampling=sampling,
            concurrency=options.concurrency,
            rounds=options.rounds,
            spare_prompts=spare,
            vocabulary_path=Path(folder, "list.json"),
        )
        return _compare(comparison, options)


def _compare(comparison: Comparison, options: argparse.Namespace) -> int:
    """Runs the comparison, reports the rounds that finished, and returns the exit status."""
    comparison.on_progress = progress = Progress(comparison.seconds_left)
    progress("checking the settings", 0)
    for spec in _speculative_configs(options):
        comparison.add(spec, options.lengths, options.extras)
    status = 0
    try:
        with progress:
            comparison.run()
    except KeyboardInterrupt:
        print("\nInterrupted. These are the finished rounds.", file=sys.stderr)
        status = _INTERRUPTED
    except ValueError as error:  # the finished rounds are still reported
        print(f"vllm-ascend-spec: {error}", file=sys.stderr)
        status = 2
    if any(set_up.rounds for set_up in comparison.set_ups):
        save = partial(_save_vocabulary, folder=options.plot.parent)
        _print_and_plot(report.build_report(comparison, save), options)
    return status


def _save_vocabulary(vocabulary: Path, folder: Path) -> Path:
    """Copies a draft vocabulary into `folder`, and returns the new path.

    The name has a hash of the contents, so that it never replaces a file that a server is using.
    """
    data = vocabulary.read_bytes()
    kept = folder.resolve() / f"draft-vocabulary-{hashlib.sha256(data).hexdigest()[:8]}.json"
    kept.write_bytes(data)
    return kept


def _print_and_plot(found: report.Report, options: argparse.Namespace) -> None:
    if options.json:
        print(json.dumps(found.as_json() | {"plot": str(options.plot)}, indent=2))
    else:
        print(f"Plot: {options.plot}\n")
        show(found)
    from vllm_ascend_spec.tools.bench.plot import draw

    draw(found, options.plot)
