import copy
import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import get_scheduler

from packtune.config.training import CheckpointConfig, OptimizerConfig, ParallelConfig, TrainConfig
from packtune.errors import UserError
from packtune.training.optimizer.update import build_optimizer, clip_gradients, learning_rate
from packtune.training.ranks.gradients import squared_norm
from packtune.training.reporting.meter import peak_tflops

SCHEDULES = {"cosine": "cosine", "linear": "linear", "constant": "constant_with_warmup"}


@given(st.sampled_from(list(SCHEDULES)), st.sampled_from([0, 0.03, 0.5, 1, 7]), st.integers(2, 80))
def test_rates_are_those_of_transformers_but_never_zero(schedule, warmup, steps):
    cfg = OptimizerConfig(lr=0.5, schedule=schedule, warmup=warmup)
    warmup_steps = warmup if warmup >= 1 else math.ceil(warmup * steps)
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=cfg.lr)
    theirs = get_scheduler(SCHEDULES[schedule], optimizer, warmup_steps, steps)
    for step in range(1, steps + 1):
        (expected,) = theirs.get_last_lr()
        assert learning_rate(cfg, step, steps) == pytest.approx(expected or cfg.lr / warmup_steps / 2)
        optimizer.step()
        theirs.step()


@given(st.integers(0, 5), st.integers(1, 10), st.integers(20, 40))
def test_a_floor_and_warm_up_stable_decay_are_those_of_transformers(warmup, decay, steps):
    wsd = {"num_decay_steps": decay, "min_lr_ratio": 0.2, "decay_type": "linear"}
    for ours, name, options in (
        ({}, "cosine_with_min_lr", {"min_lr": 0.1}),
        ({"schedule": "wsd", "decay": decay}, "warmup_stable_decay", wsd),
    ):
        cfg, optimizer = (
            OptimizerConfig(lr=0.5, min_lr=0.1, warmup=warmup, **ours),
            torch.optim.SGD([torch.zeros(1)], 0.5),
        )
        (curve,) = get_scheduler(name, optimizer, warmup, steps, options).lr_lambdas
        for done in range(warmup, steps):
            assert learning_rate(cfg, done + 1, steps) == pytest.approx(0.5 * curve(done))


@pytest.mark.parametrize("schedule", SCHEDULES)
def test_a_run_of_one_step_has_the_full_rate(schedule):
    assert learning_rate(OptimizerConfig(lr=0.5, schedule=schedule), 1, 1) == 0.5


@pytest.mark.parametrize("fused", [True, False])
@pytest.mark.parametrize("max_norm", [None, 20.0])
def test_updates_are_those_of_torch_and_spare_frozen_weights_and_biases(fused, max_norm):
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(5, 37), torch.nn.Linear(37, 3))
    model[1].bias.requires_grad_(False)
    reference = copy.deepcopy(model)

    def plain_adamw(net):
        groups = [{"params": [net[0].weight, net[1].weight]}, {"params": [net[0].bias], "weight_decay": 0}]
        return torch.optim.AdamW(groups, lr=0.01, weight_decay=0.3, eps=0.1)

    cfg = OptimizerConfig(lr=0.01, weight_decay=0.3, eps=0.1)
    ours, theirs = build_optimizer(model, cfg) if fused else plain_adamw(model), plain_adamw(reference)
    for size in (50.0, 0.1, 30.0, 0.2):  # Only every other step is clipped.
        for net in (model, reference):
            (size * net(torch.ones(5)).sum()).backward()
        norm = torch.nn.utils.clip_grad_norm_(reference.parameters(), max_norm or math.inf)
        clip_gradients(ours, norm.item(), max_norm)
        for optimizer in (ours, theirs):
            optimizer.step()
            optimizer.zero_grad()
        torch.testing.assert_close(model.state_dict(), reference.state_dict())
        assert all(weight.grad is None for weight in model.parameters())


def test_the_norm_of_a_large_matrix_is_exact():
    torch.manual_seed(0)
    gradients = [torch.randn(20_000, 256) * torch.rand(20_000, 1) ** 8, torch.ones(3), torch.ones(0, 4)]
    expected = sum(gradient.double().square().sum() for gradient in gradients)
    assert squared_norm(gradients).item() == pytest.approx(expected.item(), rel=1e-6)


def test_peaks_are_known_only_for_listed_devices_in_bf16():
    names = ["NVIDIA H100 80GB HBM3", "NVIDIA H100 PCIe", "NVIDIA A100-SXM4-80GB", "NVIDIA RTX A1000", "CPU"]
    assert [peak_tflops(name, torch.bfloat16) for name in names] == [989, 756, 312, None, None]
    assert peak_tflops(names[0], torch.float32) is None


@pytest.mark.parametrize(
    ("section", "key", "value"),
    [
        (OptimizerConfig, "lr", 0),
        (OptimizerConfig, "betas", [0.9]),
        (OptimizerConfig, "betas", [0.9, 1.0]),
        (OptimizerConfig, "warmup", -1),
        (OptimizerConfig, "weight_decay", math.nan),
        (TrainConfig, "steps", 0),
        (TrainConfig, "seed", -1),
        (ParallelConfig, "replicas", 0),
        (CheckpointConfig, "keep", 0),
    ],
)
def test_bad_settings_are_refused_by_name(section, key, value):
    with pytest.raises(UserError, match=rf"\.{key} must"):
        section(**{key: value})
