import pytest
import torch
from families import small_model
from model.helpers import count_flops
from tiny import batch_of, random_samples

from packtune.config.batch import BatchConfig
from packtune.model import load_model
from packtune.model.cost import step_flops
from packtune.objectives import balanced_cross_entropy
from packtune.packing import pack, pack_step


@pytest.mark.parametrize("model_type", ["qwen3_moe", "gpt_oss", "deepseek_v3", "gemma4_text"])
def test_the_balancing_loss_evens_out_the_load(tmp_path, model_type):
    small_model(model_type).save_pretrained(tmp_path)
    model, packed = load_model(str(tmp_path)), pack(random_samples([60, 60]))
    routers = [model.get_submodule(each.router).weight for each in model.architecture.experts]
    optimizer, spreads = torch.optim.Adam(routers, lr=3e-3, eps=1e-4), []  # The first gradient is rounding.
    for _ in range(12):
        optimizer.zero_grad()
        balanced_cross_entropy(model, packed)[1]["balance_loss"].backward()
        optimizer.step()
        model.balance.finish_step()
        spreads.append(model.balance.last_picks.std())
    assert spreads[-1] < 0.6 * spreads[0]


def test_flops_count_only_the_experts_that_a_token_is_sent_to(tmp_path, monkeypatch):
    monkeypatch.setattr("packtune.kernels.linear.ONEDNN_TYPES", [])
    monkeypatch.setattr(
        "packtune.model.attention.varlen_attention", lambda q, k, v, *_: q + k.sum() + v.sum()
    )
    monkeypatch.setattr("packtune.model.weights.load.check_model", lambda _: None)
    # Experts of this width take plain matmuls, which the counter knows.
    small_model("qwen3_moe", moe_intermediate_size=21, use_sliding_window=False).save_pretrained(tmp_path)
    model, step = (
        load_model(str(tmp_path)),
        pack_step(batch_of(random_samples([40])), BatchConfig(pack_tokens=64)),
    )
    with count_flops() as counter:
        model(step.packs[0]).backward()
    attention, routers = 4 * 6 * 40**2 * 64, 4 * 6 * 40 * 8 * 64  # The count leaves the small routers out.
    assert step_flops(model.architecture, step) == counter.get_total_flops() + attention - routers
