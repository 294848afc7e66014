"""Fails when vLLM launches a kernel that we have not replaced, changes what we subclass, or renames
state that we read or write.

The two text files describe the oldest release of vLLM that we support. For a later one, a `.diff`
file beside each lists the lines that differ. Once the code is adapted,
`python -m tests.parity.test_interfaces` rewrites the files of the installed release.
"""

import ast
import inspect
import pkgutil
import re
from functools import cache
from importlib import import_module
from pathlib import Path

import pytest
import vllm
from vllm.platforms.interface import Platform
from vllm.utils.import_utils import resolve_obj_by_qualname
from vllm.v1.worker import gpu

import vllm_ascend_spec
from vllm_ascend_spec.ascend.ops.fallbacks.table import FALLBACKS
from vllm_ascend_spec.proposers import Step
from vllm_ascend_spec.speculation.catalog import Method, config_class_of
from vllm_ascend_spec.upstream.version import VLLM_VERSIONS, vllm_version

pytestmark = pytest.mark.parity
SIGNATURES = Path(__file__).with_name("signatures.txt")
INHERITED_STATE = Path(__file__).with_name("inherited_state.txt")
# Start of a kernel's name -> why it never runs on our device.
UNREACHED = {
    "block_table.": "TensorBlockTables replaces the class",
    "spec_decode.rejection_sampler": "FusedSampler replaces the class",
    "cp_utils.": "context parallelism is refused",
    "mm.": "only text is served",
    "model_states.mamba_hybrid.": "RecurrentModelState replaces the class",
    "model_states.recoverssm.": "state-space models are refused",
    "model_states.prompt_embeds.": "prompt embeddings are refused",
    "sample.batch_shard.": "batch-sharded sampling is refused",
    "spec_decode.draft_logits.": "batch-sharded sampling is refused",
    "sample.output._compact_sampling_mask": "sampling masks are refused",
    "sample.trace_replay.": "trace replay is refused",
    "sample.watermark.": "watermarking is refused",
    "spec_decode.acceptance_estimator.": "enable_adaptive_verification is refused",
    "spec_decode.adaptive_verification.": "enable_adaptive_verification is refused",
    "spec_decode.suffix.speculator._suffix_observe": "enable_adaptive_verification is refused",
    "spec_decode.multi_module_mtp.": "a checkpoint with several MTP layers is refused",
    "spec_decode.xpress.": "the method is refused",
}


def launches():
    """(the launching function, the kernel), by their names under the runner's package."""
    root = Path(gpu.__file__).parent
    for path in root.rglob("*.py"):
        module = ".".join(path.relative_to(root).with_suffix("").parts)
        for function in ast.walk(ast.parse(path.read_text())):
            for call in ast.walk(function) if isinstance(function, ast.FunctionDef) else ():
                if isinstance(call, ast.Call) and isinstance(call.func, ast.Subscript):
                    name = ast.unparse(call.func.value)
                    if name not in ("list", "deque"):  # generic types look the same
                        yield f"{module}.{function.name}", f"{module}.{name}"


def test_every_launch_is_replaced_or_out_of_reach():
    left = {kernel for launcher, kernel in launches() if not {launcher, kernel} & {*FALLBACKS}}
    assert not {name for name in left if not name.startswith(tuple(UNREACHED))}
    assert all(any(name.startswith(start) for name in left) for start in UNREACHED)


def our_classes():
    yield from (resolve_obj_by_qualname(config_class_of(method)) for method in Method)
    for found in pkgutil.walk_packages(vllm_ascend_spec.__path__, "vllm_ascend_spec."):
        if not found.name.endswith("_cpu_kernels"):
            members = vars(import_module(found.name)).values()
            yield from (m for m in members if inspect.isclass(m) and m.__module__ == found.name)


def replaced_parameters(name):
    """From the source, since what wraps a kernel depends on whether Triton is at hand."""
    module, attribute = FALLBACKS[name].place
    for node in ast.parse(inspect.getsource(module)).body:
        if isinstance(node, ast.FunctionDef) and node.name == attribute:
            return [argument.arg for argument in node.args.args + node.args.kwonlyargs]
    return inspect.signature(getattr(module, attribute)).parameters  # it is imported there


def signatures():
    found = {name: replaced_parameters(name) for name in FALLBACKS}
    for cls in our_classes():
        ours = {n for c in cls.__mro__ if c.__module__.startswith("vllm_ascend") for n in vars(c)}
        for base in (base for base in cls.__mro__ if base.__module__.startswith("vllm.")):
            for name in ours & vars(base).keys():
                if inspect.isroutine(member := getattr(base, name)):
                    found[f"{base.__name__}.{name}"] = inspect.signature(member).parameters
    # A new hook may make a reach in upstream/ needless.
    hooks = [name for name in vars(Platform) if not name.startswith("_")]
    lines = [f"{name}({', '.join(parameters)})" for name, parameters in found.items()]
    return sorted([*lines, *(f"Platform: {name}" for name in hooks)])


def differences(oldest, found):
    """The lines of the file `oldest` that `found` has lost, and then those that it has gained."""
    known = oldest.read_text().splitlines()
    lost = [f"-{line}" for line in known if line not in found]
    return lost + [f"+{line}" for line in found if line not in known]


def differences_file(oldest):
    """None under the oldest release itself."""
    is_oldest = vllm_version() == VLLM_VERSIONS[0]
    return None if is_oldest else oldest.with_suffix(f".{vllm_version()}.diff")


def assert_pinned(oldest, found):
    file = differences_file(oldest)
    assert differences(oldest, found) == (file.read_text().splitlines() if file else [])


def pin(oldest, found):
    file = differences_file(oldest)
    lines = differences(oldest, found) if file else found
    (file or oldest).write_text("".join(f"{line}\n" for line in lines))


def test_what_we_override_or_replace_has_the_signature_that_we_know():
    assert_pinned(SIGNATURES, signatures())


@cache
def module_tree(name):
    return ast.parse(inspect.getsource(import_module(name)))


@cache
def attributes_of_self(cls, only_assigned):
    """The names that a class's own source uses on `self`, or else just those that it assigns."""
    names = {*vars(cls), *vars(cls).get("__annotations__", ())} if only_assigned else set()
    for node in module_tree(cls.__module__).body:
        if isinstance(node, ast.ClassDef) and node.name == cls.__name__:
            names |= {
                each.attr
                for each in ast.walk(node)
                if isinstance(each, ast.Attribute) and ast.unparse(each.value) == "self"
                if isinstance(each.ctx, ast.Store) or not only_assigned
            }
    return {name for name in names if not name.startswith("__")}


def inherited_state():
    """What our subclasses use of their bases, and the private names that we use on anything else.

    Each list holds only names that vLLM defines, so a name that it renames drops out.
    """
    by_base = {}
    for cls in our_classes():
        ours = [each for each in cls.__mro__ if each.__module__.startswith("vllm_ascend")]
        used = set().union(*(attributes_of_self(each, False) for each in ours))
        for base in (base for base in cls.__mro__ if base.__module__.startswith("vllm.")):
            by_base.setdefault(base.__name__, set()).update(used & attributes_of_self(base, True))
    by_base["private, on other objects"] = private_names_used() & private_names_defined_by_vllm()
    return sorted(f"{base}: {name}" for base, names in by_base.items() for name in names)


def private_names_used():
    names = set()
    for path in Path(vllm_ascend_spec.__file__).parent.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Attribute) and ast.unparse(node.value) not in ("self", "cls"):
                names.add(node.attr)
    return {name for name in names if re.match("_[^_]", name)}


def private_names_defined_by_vllm():
    definition = re.compile(r"(?:def |self\.|^)(_\w+)(?:\(|: | = )", re.MULTILINE)
    sources = (path.read_text() for path in Path(vllm.__file__).parent.rglob("*.py"))
    return {name for source in sources for name in definition.findall(source)}


def test_vllm_still_has_the_state_that_we_read_or_write():
    """An assignment to a field that vLLM has renamed would succeed, and do nothing."""
    assert_pinned(INHERITED_STATE, inherited_state())


def test_a_step_holds_the_arguments_of_propose_in_order():
    from vllm.v1.worker.gpu.spec_decode.speculator import BaseSpeculator

    assert list(inspect.signature(BaseSpeculator.propose).parameters)[1:] == [*Step.__annotations__]


if __name__ == "__main__":
    pin(SIGNATURES, signatures())
    pin(INHERITED_STATE, inherited_state())
