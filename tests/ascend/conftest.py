import pytest

from vllm_ascend_spec.ascend.runtime.emulator.device import native


@pytest.fixture(params=native().instruction_sets())
def instruction_set(request):
    """Runs the C++ kernels with each instruction set that this CPU has."""
    native().use_instruction_set(request.param)
    yield
    native().use_instruction_set(native().instruction_sets()[0])
