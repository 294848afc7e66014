"""The table of acceptance rates learns what it is shown, and keeps kinds of request apart."""

import pytest
import torch

from vllm_ascend_spec.speculation.methods.calibration import Calibration

PEAKS = torch.tensor([[0.1, 0.95]])


def cells_at(temperature, is_drawn=False):
    kinds = Calibration.kinds(torch.tensor([float(temperature)]), torch.tensor([is_drawn]))
    return Calibration.cells(kinds, PEAKS)


def teach(calibration, cells, accepted_of_ten, steps):
    is_accepted = torch.arange(10)[:, None] < torch.tensor(accepted_of_ten)
    for _ in range(steps):
        calibration.learn(cells.expand(10, 2), is_accepted, torch.ones(10, 2, dtype=torch.bool))


def test_rates_follow_the_latest_outcomes_of_their_own_kind():
    calibration, greedy = Calibration(torch.device("cpu")), cells_at(0)
    others = torch.cat([cells_at(1), cells_at(1, is_drawn=True), cells_at(100)])
    first = calibration.rates.clone()
    assert first[greedy][0, 0] < 0.4 and first[greedy][0, 1] > 0.9
    teach(calibration, greedy, [9, 3], steps=50)
    assert calibration.rates[greedy][0].tolist() == pytest.approx([0.9, 0.3], abs=0.02)
    assert calibration.mean_rates[0] == pytest.approx(0.6, abs=0.02)
    teach(calibration, greedy, [9, 3], steps=1000)
    teach(calibration, greedy, [1, 8], steps=1000)
    assert calibration.rates[greedy][0].tolist() == pytest.approx([0.1, 0.8], abs=0.02)
    assert torch.equal(calibration.rates[others], first[others]) and len(others.unique()) == 6
    calibration.reset()
    assert torch.equal(calibration.rates, first)


def test_logits_with_no_finite_maximum_stay_inside_the_table():
    peaks = torch.tensor([[torch.nan, 0.0, 1.0]])
    lowest, zero, highest = Calibration.cells(torch.tensor([0]), peaks)[0].tolist()
    assert lowest == zero == 0 and highest + 1 == Calibration.cells(torch.tensor([1]), peaks)[0, 0]
