"""Our values cross between processes inside vLLM's objects, and leave vLLM's own as they were."""

import inspect
import pickle
from itertools import product

import numpy as np
import pytest
import torch
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.outputs import ModelRunnerOutput

from vllm_ascend_spec.speculation.protocol import UNPLANNED, Agreement, StepPlan, StepReport
from vllm_ascend_spec.speculation.tuner.sources import MATCHES, Origin, Source
from vllm_ascend_spec.upstream import carriers


def sent(message):
    return pickle.loads(pickle.dumps(message))


def test_a_plan_reaches_a_worker_in_another_process():
    output = SchedulerOutput.make_empty()
    assert StepPlan.of(sent(output)) == UNPLANNED
    plan = StepPlan(request_max_k=3, catch_up_from={"a": 7}, cache_salts={"a": "salt"})
    plan.send_with(output)
    assert StepPlan.of(sent(output)) == plan


def test_every_origin_arrives_beside_every_count_of_draft_tokens():
    cases = list(product(list(Source)[1:], [False, True], range(16), range(MATCHES), (0, 1, 15)))
    *origins, drafted = torch.tensor(cases).T
    carried = carriers.add_origins(drafted, carriers.pack_origins(*origins)).int()
    names = [*map(str, range(len(cases))), "from the method"]
    output = ModelRunnerOutput(req_ids=names, num_drafted_tokens_per_req=[*carried.tolist(), 15])
    report = StepReport.take_from(output)
    assert report.origins == {str(index): Origin(*case[:4]) for index, case in enumerate(cases)}
    assert output.num_drafted_tokens_per_req == [*drafted.tolist(), 15]


def test_dropped_tokens_are_not_taken_for_nans_or_nans_for_them():
    nans, dropped = torch.tensor([0, 5, 2**30, 0]), torch.tensor([15, 0, 1, 0])
    carried = carriers.add_dropped_tokens(nans, dropped).int().tolist()
    output = ModelRunnerOutput(req_ids=[*"abcd"])
    output.num_nans_in_logits = dict(zip("abcd", carried, strict=True))
    report = StepReport.take_from(output)
    assert (report.dropped_tokens, report.unusable_rows) == (16, 2)
    assert output.num_nans_in_logits == {"a": 0, "b": 5, "c": 2**24 - 1, "d": 0}


def test_vllms_suffix_decoding_knows_no_salt():
    from vllm.v1.worker.gpu.spec_decode.suffix import speculator

    source = inspect.getsource(speculator)
    assert "_suffix_ingest_kernel" in source and "salt" not in source.lower()


@pytest.mark.parametrize(("vocab_size", "salts"), [(2**15, 65_535), (151_936, 8_191)])
def test_marked_tokens_differ_between_salts_and_come_back_whole(vocab_size, salts):
    marks, ids = carriers.SaltMarks(vocab_size), [0, vocab_size - 1] * 4
    assert marks.max_number == salts
    tokens = torch.tensor(ids, dtype=torch.int32)
    numbers = np.repeat([1, 2, salts], 2)  # The first two tokens have no salt.
    with marks.applied(tokens, torch.arange(2, 8), torch.from_numpy(marks.of(numbers))):
        assert tokens.min() == 0 and len(tokens.unique()) == len(ids)
        assert marks.unmark(tokens).tolist() == ids
        assert marks.unmark_drafts(torch.tensor([tokens[-1], -1])).tolist() == [ids[-1], -1]
    assert tokens.tolist() == ids


def test_the_ranks_agreement_arrives():
    output, agreement = ModelRunnerOutput(req_ids=["a"]), Agreement(leader=1, k=3)
    assert StepReport.take_from(output).agreement is None
    arrived = sent(carriers.with_remarks(output, agreement=agreement))
    assert StepReport.take_from(arrived).agreement == agreement and arrived.req_ids == ["a"]
