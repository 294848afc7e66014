"""Say what `vllm serve` would do with a model and its flags, with no weights and no device."""

import argparse
import json
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from dataclasses import asdict

from vllm_ascend_spec.tools.explain import installation, report

_STDOUT, _STDERR = 1, 2


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [-h] [--json] MODEL [the flags of `vllm serve`]"
    parser.epilog = (
        "Exits with 0 if the server would speculate, 1 if it would refuse to start, 2 if that "
        "cannot be told, and 3 if it would start with speculation off."
    )


@contextmanager
def _stdout_to_stderr() -> Iterator[None]:
    """Keeps everything but the report out of stdout, even what a vendor's C library prints."""
    sys.stdout.flush()
    original = os.dup(_STDOUT)
    os.dup2(_STDERR, _STDOUT)
    try:
        with redirect_stdout(sys.stderr):
            yield
    finally:
        sys.stdout.flush()
        os.dup2(original, _STDOUT)
        os.close(original)


def run(options: argparse.Namespace) -> int:
    if not options.engine_flags:
        raise ValueError("Name a model: explain MODEL [the flags of `vllm serve`].")
    with _stdout_to_stderr():
        installation.load()
        from vllm_ascend_spec.tools.explain.explanation import explain

        explanation = explain(options.engine_flags)
    if options.json:
        print(json.dumps(asdict(explanation), indent=2))
    else:
        report.show(explanation)
    return 1 if not explanation.starts else 0 if explanation.speculating else 3
