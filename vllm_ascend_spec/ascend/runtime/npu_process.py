"""Sets the environment variables that torch-npu reads as it starts. docs/install.md lists them."""

from collections.abc import Iterator, MutableMapping

TASK_QUEUE = "TASK_QUEUE_ENABLE"
ALLOCATOR = "PYTORCH_NPU_ALLOC_CONF"
_GENERIC_ALLOCATOR = "PYTORCH_ALLOC_CONF"  # torch-npu raises if both this and ALLOCATOR are set
_START_METHOD = "VLLM_WORKER_MULTIPROC_METHOD"
_EXPANDABLE = "expandable_segments:True"
VARIABLES = (TASK_QUEUE, ALLOCATOR, _GENERIC_ALLOCATOR)
# With one of these allocator options the user has either decided about expandable segments, or set
# something that torch-npu cannot combine with them.
_DECIDING_OPTIONS = {"expandable_segments", "max_split_size_mb", "garbage_collection_threshold"}


def prepare(
    environ: MutableMapping[str, str], captures_graphs: bool, npu_in_use: bool, sleeps: bool
) -> Iterator[str]:
    """Changes `environ`, and yields a warning wherever that overrules the user."""
    if captures_graphs and environ.get(TASK_QUEUE, "").strip() == "2":
        environ[TASK_QUEUE] = "1"
        yield f"{TASK_QUEUE}=2 cannot capture graphs, so it is now 1. --enforce-eager keeps it."
    if npu_in_use and environ.get(_START_METHOD) != "spawn":
        environ[_START_METHOD] = "spawn"
        yield (
            "This process has used the NPU and cannot fork, so the engine is spawned. A script "
            "must then start it under `if __name__ == '__main__':`."
        )
    yield from _configure_allocator(environ, captures_graphs, sleeps)


def _configure_allocator(
    environ: MutableMapping[str, str], captures_graphs: bool, sleeps: bool
) -> Iterator[str]:
    """Turns on expandable segments, unless the user's options or sleep mode rule that out."""
    name = _GENERIC_ALLOCATOR if _GENERIC_ALLOCATOR in environ else ALLOCATOR
    options = [option for option in environ.get(name, "").replace(" ", "").split(",") if option]
    if captures_graphs and "pin_memory_expandable_segments:True" in options:
        raise ValueError(
            f"{name} has pin_memory_expandable_segments:True, under which torch-npu cannot "
            "capture graphs. Remove it, or pass --enforce-eager."
        )
    if sleeps:  # torch-npu's pools with an allocator of their own have no expandable segments.
        if _EXPANDABLE in options:
            environ[name] = ",".join(option for option in options if option != _EXPANDABLE)
            yield f"--enable-sleep-mode cannot have {_EXPANDABLE}, so it is dropped from {name}."
        return
    # A step's temporaries change size with the draft length, and would fragment fixed segments.
    if not _DECIDING_OPTIONS & {option.partition(":")[0] for option in options}:
        environ[name] = ",".join([*options, _EXPANDABLE])
