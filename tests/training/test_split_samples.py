"""Samples that are split across ranks give the update of one rank, in less memory."""

import json
import re
import shutil

import pytest
import tiny
from families import small_model
from hybrids import HYBRID
from training.jobs import ROOT, assert_same_run, read_metrics, succeed

ODD_HEADS = {"hidden_size": 72, "num_attention_heads": 9, "num_key_value_heads": 3}
FEW_HEADS = {
    "model_type": "mistral",
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "sliding_window": 50,
}

KEPT_BYTES = """
import tiny
from packtune.model.cost import scheduling_cost
from packtune.model.weights import load_model
from packtune.config.batch import BatchConfig
from packtune.packing.step import pack_step
from packtune.training.ranks.world import join_world

with join_world() as world:
    model, kept = load_model(sys.argv[1]), {}
    batch, cost = tiny.batch_of(tiny.random_samples([4000])), scheduling_cost(model.architecture)
    [pack] = pack_step(batch, BatchConfig(pack_tokens=1000), cost, world.rank, world.size).packs
    def keep(tensor):
        kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor
    with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        model(pack).backward()
    world.say(f"kept {max(world.gather(sum(kept.values())))}")
"""

SPLIT_GRADIENTS = """
import tiny
from packtune.model.weights import load_model
from packtune.packing.pack import pack, pack_part
from packtune.training.ranks.world import join_world

def gradient(model, packed):
    return torch.cat([x.flatten() for x in torch.autograd.grad(model(packed), list(model.parameters()))])

with join_world() as world:
    for model in map(load_model, sys.argv[1:]):
        for length in (7, 100):
            split, other = tiny.random_samples([length, 12])
            beside = [other, tiny.sample([*other.input_ids[:6], 5, 5])]
            own = pack(beside, share_prefixes=True) if world.rank == 1 else None
            found = gradient(model, pack_part(split, world.rank, world.size, own))
            torch.distributed.all_reduce(found)
            expected = gradient(model, pack([split, *beside]))
            world.say(f"error {(found - expected).norm() / expected.norm()}")
"""


def mixed_step(folder, shape):
    """Settings for two steps of long and short samples. One long sample trains only its last tokens."""
    tiny.write_tokenizer(tiny.write_model(folder / "base", **shape))
    samples = tiny.random_samples([401, 150, 90, 33, 20, 20, 7, 2])
    samples[0].trained[:-30] = False
    samples[4].input_ids[:12] = samples[5].input_ids[:12] = samples[1].input_ids[:12]
    with (folder / "ids.jsonl").open("w") as file:
        for ids, trained in samples:
            labels = [token if on else -100 for token, on in zip(ids.tolist(), trained, strict=True)]
            print(json.dumps({"input_ids": ids.tolist(), "labels": labels}), file=file)
    copy = shutil.copy(folder / "ids.jsonl", folder / "copy.jsonl")
    paths = [f"model.path={folder / 'base'}", f"data.train={folder / 'ids.jsonl'}", f"data.eval={copy}"]
    return [*paths, "train.steps=2", "optimizer.lr=1e-3", "train.precision=fp32", "batch.pack_tokens=128"]


@pytest.mark.parametrize(
    ("ranks", "shape", "recipe", "options"),
    [
        (2, ODD_HEADS, "full_sft", ""),
        (4, ODD_HEADS, "full_sft", "parallel.replicas=2"),
        (4, FEW_HEADS, "full_sft", "train.activation_checkpointing=true parallel.reduce_once=false"),
        (3, {"model_type": "qwen3", "head_dim": 16}, "lora_sft", ""),
        (2, HYBRID, "full_sft", "train.activation_checkpointing=true"),
    ],
)
@pytest.mark.slow_after(1)
def test_a_step_of_long_and_short_samples_is_that_of_one_rank(tmp_path, ranks, shape, recipe, options):
    settings, script = mixed_step(tmp_path, shape), ROOT / "recipes" / f"{recipe}.py"
    succeed(*settings, "batch.packing=false", f"output_dir={tmp_path / 'one'}", script=script)
    succeed(*settings, *options.split(), f"output_dir={tmp_path / 'split'}", script=script, ranks=ranks)
    print(f"{ranks} ranks: {assert_same_run(tmp_path / 'split', tmp_path / 'one'):.1e}")
    assert [line["split_samples"] for line in read_metrics(tmp_path / "split")] == [2, 2]
    assert [line["split_samples"] for line in read_metrics(tmp_path / "one")] == [0, 0]


def test_recurrent_layers_give_a_split_sample_the_gradients_of_a_whole_one(tmp_path):
    """One rank gets no head of the delta net, and a short sample's parts are narrower than a convolution."""
    models = {
        "qwen3_5_text": {"linear_num_key_heads": 1, "linear_num_value_heads": 2},
        "falcon_h1": {},
        "lfm3": {"conv_L_cache": 7},
    }
    for name, options in models.items():
        small_model(name, **options).save_pretrained(tmp_path / name)
    (script := tmp_path / "split.py").write_text(f"import sys, torch\n{SPLIT_GRADIENTS}")
    output = succeed(*(tmp_path / name for name in models), script=script, ranks=3)
    errors = list(map(float, re.findall(r"error (\S+)", output)))
    assert len(errors) == 6 and all(error < 1e-4 for error in errors), errors


@pytest.mark.slow
def test_a_rank_keeps_its_share_of_the_activations(tmp_path):
    tiny.write_model(tmp_path, **ODD_HEADS)
    (script := tmp_path / "kept.py").write_text(f"import sys, torch\n{KEPT_BYTES}")
    outputs = {ranks: succeed(tmp_path, script=script, ranks=ranks) for ranks in (1, 2, 4)}
    kept = {ranks: int(re.search(r"kept (\d+)", output)[1]) for ranks, output in outputs.items()}
    print(kept)
    assert kept[2] < 0.6 * kept[1] and kept[4] < 0.36 * kept[1]  # The busiest has 5, then 3, of the 9 heads.
