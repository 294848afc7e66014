"""The entry point of the `vllm-ascend-spec` command."""

import argparse
import os
import sys
from importlib.metadata import version

from vllm_ascend_spec.tools.bench import command as bench
from vllm_ascend_spec.tools.check import command as check
from vllm_ascend_spec.tools.explain import command as explain
from vllm_ascend_spec.tools.status import command as status

# Each module has `add_arguments` and `run`, and its docstring is the command's help.
_COMMANDS = {"check": check, "explain": explain, "bench": bench, "status": status}


def main(arguments: list[str] | None = None) -> int:
    """Runs one command, and returns its exit status: 2 after an error, and 130 after Ctrl-C."""
    parser = argparse.ArgumentParser(
        prog="vllm-ascend-spec", description="Speculative decoding for vLLM on Ascend NPUs."
    )
    parser.add_argument("--version", action="version", version=version("vllm-ascend-spec"))
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, command in _COMMANDS.items():
        subparser = commands.add_parser(name, help=command.__doc__, description=command.__doc__)
        subparser.add_argument("--json", action="store_true", help="print the result as JSON")
        command.add_arguments(subparser)
        subparser.set_defaults(run=command.run)
    options, engine_flags = parser.parse_known_args(arguments)
    if engine_flags and options.run not in (bench.run, explain.run):
        parser.error(f"unrecognized arguments: {' '.join(engine_flags)}")
    options.engine_flags = engine_flags
    os.environ.setdefault("VLLM_LOGGING_LEVEL", "ERROR")
    os.environ.setdefault("VLLM_LOGGING_STREAM", "ext://sys.stderr")
    try:
        return options.run(options)
    except (ValueError, OSError) as error:
        print(f"vllm-ascend-spec: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
