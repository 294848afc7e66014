"""The user's own worker extension keeps what vLLM gives one, although ours has its place."""

from types import SimpleNamespace

import pytest

from vllm_ascend_spec import upstream
from vllm_ascend_spec.guest.worker import GuestExtension
from vllm_ascend_spec.speculation.config import SpecConfig


class Extension:
    def destroy_worker_extension(self):
        self.is_destroyed = True

    def greet(self):
        return "hello"


def test_it_may_be_added_again_but_may_not_hide_a_name_of_the_workers():
    class Worker(GuestExtension):
        def load_model(self): ...

    class Clashing:
        def load_model(self): ...

    for _ in range(2):
        upstream.add_worker_extension(Worker, Extension)
    assert Worker().greet() == "hello"
    with pytest.raises(ValueError, match="Clashing defines load_model, which Worker already has"):
        upstream.add_worker_extension(Worker, Clashing)


@pytest.mark.parametrize("name", ["", f"{__name__}.Extension"])
def test_it_is_destroyed_with_the_worker(name):
    spec = SimpleNamespace()
    SpecConfig("ngram", method_k=4, max_k=4, users_worker_extension=name).store_in(spec)
    worker = SimpleNamespace(vllm_config=SimpleNamespace(speculative_config=spec))
    GuestExtension.destroy_worker_extension(worker)
    assert hasattr(worker, "is_destroyed") == bool(name)
