"""8-bit state, bf16 weights and float8: against torch and torchao, then in real runs."""

import copy
import shutil
from functools import partial

import pytest
import tiny
import torch
from safetensors.torch import load_file
from training.jobs import RECIPE, assert_same_run, read_metrics, refuse, succeed

from packtune.commands.validate import validate
from packtune.config import Config, ConfigWithLora
from packtune.config.load import load_config
from packtune.config.training import OptimizerConfig
from packtune.errors import UserError
from packtune.kernels import rounding
from packtune.kernels.cpu import has_cpu_kernels
from packtune.kernels.eight_bit import decode, encode_into, make_codebook
from packtune.kernels.quiet import import_torchao
from packtune.model.layers import Embedding
from packtune.training.optimizer.adamw import LowPrecisionAdamW
from packtune.training.optimizer.update import build_optimizer

ALL = ["optimizer.state=8bit", "train.bf16_weights=true", "train.float8=true"]


def matrices(*shapes, dtype=torch.float32):
    torch.manual_seed(0)
    return torch.nn.ParameterList((0.05 * torch.randn(shape)).to(dtype) for shape in shapes)


def drift(model, optimizer, steps):
    """How far noisy gradients that lean one way move the weights. Every call sees the same gradients."""
    random = torch.Generator().manual_seed(1)
    before = torch.cat([weight.detach().float().flatten() for weight in model])
    for _ in range(steps):
        sum((w * (1 + torch.randn(w.shape, generator=random))).sum() for w in model).backward()
        optimizer.step()
        optimizer.zero_grad()
    return torch.cat([weight.detach().float().flatten() for weight in model]) - before


def test_8_bit_updates_are_those_of_torchaos_optimizer_and_near_torchs(monkeypatch):
    monkeypatch.setitem(rounding.CHUNK, "cpu", 3000)  # several parts, the last one short
    cfg = OptimizerConfig(lr=1e-3, weight_decay=0.1, state="8bit")
    ours, theirs, exact = (matrices((16, 512)) for _ in range(3))
    moved = drift(ours, build_optimizer(ours, cfg), 30)
    with torch.compiler.set_stance("force_eager"):
        expected = drift(theirs, import_torchao().optim.AdamW8bit(theirs, lr=1e-3, weight_decay=0.1), 30)
    assert (moved - expected).norm() < 1e-3 * expected.norm()
    expected = drift(exact, torch.optim.AdamW(exact, lr=1e-3, weight_decay=0.1), 30)
    assert (moved - expected).norm() < 0.03 * expected.norm()


def test_8_bit_state_is_about_a_quarter_of_the_size_whatever_the_rows():
    model = matrices((577, 576), (3, 256), (1, 1536), (576,))
    optimizer = build_optimizer(model, OptimizerConfig(state="8bit"))
    drift(model, optimizer, 1)
    size = sum(tensor.nbytes for state in optimizer.state.values() for tensor in state.values())
    assert size < 0.27 * sum(2 * weight.nbytes for weight in model)


@pytest.mark.parametrize("state", ["full", "8bit"])
def test_bf16_weights_move_as_in_fp32_where_plain_bf16_does_not(state):
    ours, plain = (matrices((64, 192), (4096,), dtype=torch.bfloat16) for _ in range(2))
    exact = copy.deepcopy(plain).float()
    expected = drift(exact, torch.optim.AdamW(exact, lr=2e-5, weight_decay=0), 100)
    moved = drift(ours, build_optimizer(ours, OptimizerConfig(lr=2e-5, state=state)), 100)
    for part in (slice(-4096), slice(-4096, None)):
        assert moved[part].mean() / expected[part].mean() == pytest.approx(1, abs=0.03)
    assert drift(plain, torch.optim.AdamW(plain, lr=2e-5, weight_decay=0), 100).mean() / expected.mean() < 0.3


def test_a_bf16_second_moment_still_decays():
    """A step takes a thousandth off it, which rounding to the nearest bf16 would undo."""
    (weight,) = model = matrices((64, 256), dtype=torch.bfloat16)
    optimizer = build_optimizer(model, OptimizerConfig())
    for size in [1.0] + [0.0] * 100:
        weight.grad = torch.full(weight.shape, size)
        optimizer.step()
    assert optimizer.state[weight]["exp_avg_sq"].float().mean() == pytest.approx(1e-3 * 0.999**100, rel=0.01)


def test_gradients_of_many_microbatches_are_not_rounded_away():
    (weight,) = model = matrices((4, 16), dtype=torch.bfloat16)
    build_optimizer(model, OptimizerConfig())
    for _ in range(1000):  # A sum in bf16 would stay at 256.
        weight.sum().backward()
    assert weight.grad.unique().tolist() == [1000]


def test_the_gradients_of_a_frequent_token_are_not_rounded_away():
    table = Embedding(3, 4, dtype=torch.bfloat16)
    table.compute_dtype = torch.bfloat16
    table(torch.tensor([2] * 1000 + [0])).sum().backward()
    assert table.weight.grad[:, 0].tolist() == [1, 0, 1000]


def test_one_compiled_update_serves_all_shapes_and_rates_and_equals_the_eager_one(monkeypatch):
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend="aot_eager"))  # as traced for a GPU
    settings = {"lr": 1e-2, "betas": (0.9, 0.999), "eps": 1e-8, "weight_decay": 0.0}

    def moved(compiled):
        model = matrices((40, 192), (24, 512), (9, 48), (5,), dtype=torch.bfloat16)
        optimizer = LowPrecisionAdamW(list(model), settings, True, compiled)
        drift(model, optimizer, 1)
        optimizer.param_groups[0]["lr"] = 1e-3
        return drift(model, optimizer, 5)

    graphs = torch._dynamo.utils.counters["stats"]["unique_graphs"]
    assert (moved(True) - moved(False)).norm() < 0.02 * moved(False).norm()
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] == graphs + 2  # widening and narrowing


def saved(folder, step):
    """A checkpoint's tensors, put together from its shards."""
    shards = [load_file(file) for file in sorted(folder.glob(f"checkpoints/step-{step:06d}/shard-*"))]
    rows = {key: [torch.atleast_1d(shard[key]) for shard in shards if key in shard] for key in shards[0]}
    return {key: torch.cat(parts) for key, parts in rows.items()}


def losses(folder):
    return [line["loss"] for line in read_metrics(folder)]


@pytest.mark.parametrize(("option", "tolerance"), list(zip(ALL, [0.002, 0.002, 0.01], strict=True)))
def test_each_option_follows_fp32_quietly_and_resumes_exactly(
    settings, unbroken, tmp_path, option, tolerance
):
    output = succeed(
        *settings, option, "checkpoint.every=4", "checkpoint.keep=3", f"output_dir={tmp_path / 'a'}"
    )
    assert "torchao" not in output and "arning" not in output
    assert ("emulates float8" in output) == ("float8" in option)
    assert losses(unbroken) != losses(tmp_path / "a") == pytest.approx(losses(unbroken), rel=tolerance)
    types = {tensor.dtype for tensor in saved(tmp_path / "a", 9).values()}
    assert (torch.uint8 in types, torch.bfloat16 in types) == ("8bit" in option, "bf16" in option)

    back_to_step_4(tmp_path / "a", tmp_path / "b")
    assert "after step 4" in succeed(*settings, option, f"output_dir={tmp_path / 'b'}")
    assert_same_run(tmp_path / "b", tmp_path / "a", tolerance=0)


def back_to_step_4(run, copy):
    shutil.copytree(run, copy, ignore=shutil.ignore_patterns("model", "run.json", "step-00000[5-9]"))


@pytest.mark.parametrize(("recipe", "first"), [("full_sft.py", 3), ("lora_sft.py", 2)])
@pytest.mark.slow_after(1)
def test_all_options_together_resume_on_any_ranks(settings, tmp_path, recipe, first):
    def run(name, *more, **options):
        every = ["checkpoint.every=4", "checkpoint.keep=3", "batch.pack_tokens=128", "train.steps=6"]
        succeed(
            *settings,
            *ALL,
            *every,
            *more,
            f"output_dir={tmp_path / name}",
            script=RECIPE.with_name(recipe),
            **options,
        )
        return saved(tmp_path / name, 6)

    expected = run("unbroken", ranks=first)
    for ranks in (first, first - 1):
        back_to_step_4(tmp_path / "unbroken", tmp_path / str(ranks))
        tensors = run(str(ranks), ranks=ranks)
        assert {k: (v.shape, v.dtype) for k, v in tensors.items()} == {
            k: (v.shape, v.dtype) for k, v in expected.items()
        }
        assert losses(tmp_path / str(ranks)) == pytest.approx(losses(tmp_path / "unbroken"), rel=0.01)
        for kind in ("exp_avg_sq_scale", "exp_avg_sq"):  # Two steps leave these mostly as they were loaded.
            got, wanted = (
                torch.cat([v.float().flatten() for k, v in sorted(t.items()) if k.endswith(kind)])
                for t in (tensors, expected)
            )
            assert (got - wanted).norm() < 0.1 * wanted.norm()
    assert_same_run(tmp_path / str(first), tmp_path / "unbroken", tolerance=0)


def test_replicas_round_alike_and_shards_sum_their_gradients_in_fp32(settings, tmp_path):
    spy = f"""
from packtune.model.weights.masters import local_part
from safetensors.torch import save_file
from torch.optim.optimizer import register_optimizer_step_post_hook
@register_optimizer_step_post_hook
def spy(optimizer, *_):
    weights = [weight for group in optimizer.param_groups for weight in group["params"]]
    assert all(weight.grad.dtype == local_part(weight.grad).dtype == torch.float32 for weight in weights)
    tensors = {{f"weight {{n}}": local_part(weight).clone() for n, weight in enumerate(weights)}}
    save_file({{**tensors, "grad": weights[1].grad.to_local().clone()}}, f"{tmp_path}/{{rank}}")
"""
    options = [
        "train.bf16_weights=true",
        "train.steps=2",
        "batch.pack_tokens=64",
        "parallel.reduce_once=false",
    ]
    succeed(*settings, *options, f"output_dir={tmp_path / 'sharded'}", ranks=2, before=spy)
    summed = load_file(tmp_path / "0")["grad"]
    assert not summed.bfloat16().float().equal(summed)
    succeed(
        *settings, *options, "parallel.replicas=2", f"output_dir={tmp_path / 'copies'}", ranks=2, before=spy
    )
    torch.testing.assert_close(load_file(tmp_path / "0"), load_file(tmp_path / "1"), rtol=0, atol=0)


def test_what_cannot_work_is_refused_before_the_weights_are_read(settings, tiny_model, tmp_path):
    odd = tiny.write_model(tmp_path / "odd", intermediate_size=40)
    (odd / "model.safetensors").write_text("not weights")
    options = [
        *settings,
        f"model.path={odd}",
        f"tokenizer.path={tiny_model}",
        f"output_dir={tmp_path / 'run'}",
    ]
    assert "the model has 40" in refuse(*options, "train.float8=true")
    with pytest.raises(UserError, match="the model has 40"):
        validate(load_config(Config, None, [*options, "train.float8=true"]), ranks=1)
    assert "Install g++" in refuse(*options, "train.compile=true", before="os.environ['CXX'] = 'absent'")
    with pytest.raises(UserError, match="4-bit"):
        load_config(ConfigWithLora, None, [*options, "train.float8=true", "lora.quantize=nf4"])


@pytest.mark.parametrize("signed", [True, False])
def test_each_value_gets_the_nearest_8_bit_level(signed):
    codebook, random = make_codebook(signed, torch.device("cpu")), torch.Generator().manual_seed(0)
    values = 10 ** (-9 * torch.rand(20_000, generator=random))
    values = torch.cat([values * (-1 if signed else 1) ** torch.arange(20_000), codebook.levels])[None]
    codes, scales = torch.empty_like(values, dtype=torch.uint8), torch.empty(1, 1)
    encode_into(codes, scales, values, codebook)
    nearest = (values[0, :, None] - codebook.levels).abs().amin(dim=1)
    torch.testing.assert_close(
        (decode(codes, scales, codebook) - values).abs()[0], nearest, atol=0, rtol=1e-4
    )


def test_a_plain_run_does_not_import_torchao(settings, tmp_path):
    absent = "sys.modules |= {name: None for name in sys.modules if name.startswith('torchao')}"
    succeed(*settings, "train.steps=1", f"output_dir={tmp_path}", before=absent)


@pytest.mark.skipif(not has_cpu_kernels(), reason="needs AVX-512's bf16 instructions")
def test_the_int8_backward_leaves_fsdp_free_to_release_a_weight(settings, tmp_path):
    """Only wide layers and long packs get it."""
    tiny.write_tokenizer(tiny.write_model(tmp_path / "base", hidden_size=256, intermediate_size=256))
    options = [*settings, f"model.path={tmp_path / 'base'}", "train.precision=auto", "train.steps=2"]
    options += [f"data.train={tiny.write_chats(tmp_path / 'chats.jsonl', 40)}", "batch.size=40"]
    assert "int8" in succeed(*options, f"output_dir={tmp_path / 'two'}", ranks=2)
    succeed(*options, f"output_dir={tmp_path / 'one'}")
    assert losses(tmp_path / "two") == pytest.approx(losses(tmp_path / "one"), rel=0.01)
