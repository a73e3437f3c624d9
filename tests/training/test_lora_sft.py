import json
import shutil

import pytest
import tiny
import torch
from peft import AutoPeftModelForCausalLM, PeftModel
from safetensors.torch import load_file, save_file
from training.jobs import (
    EXPORT,
    LORA,
    ROOT,
    Job,
    assert_same_run,
    in_step,
    read_metrics,
    read_weights,
    refuse,
    succeed,
)
from transformers import AutoModelForCausalLM, AutoTokenizer, GenerationConfig

from packtune.config.data import TokenizerConfig
from packtune.config.load import load_shipped_config
from packtune.data.tokenizer import load_tokenizer
from packtune.errors import UserError
from packtune.model import PackedModel, read_architecture
from packtune.model.weights import load_model, load_weights, open_weights
from packtune.model.weights.vocabulary import grow_vocabulary, untrained_tokens

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"
CHATS = tiny.batch_of([tiny.sample([5, 6]), tiny.sample([1, 5, 2])]).rows
NEW_MARKERS = tiny.CHATML.replace("<|im_start|>", "<start_of_turn>").replace("<|im_end|>", "<|end|>")


def fitted(path, tokenizer):
    architecture = read_architecture(str(path))
    return grow_vocabulary(architecture, tokenizer.rows_needed(architecture.vocab_size))


def find_untrained(path, tokenizer, rows=CHATS):
    architecture = fitted(path, tokenizer)
    return untrained_tokens(architecture, open_weights(architecture, str(path)), tokenizer, rows)


def held_out_loss(model, folder, settings):
    """The loss on the answers of a run's evaluation data, by transformers alone."""
    tokenizer, total, count = AutoTokenizer.from_pretrained(folder), 0, 0
    with open(load_shipped_config(None, settings).data.eval) as lines:  # noqa: PTH123
        chats = [json.loads(line)["messages"] for line in lines]
    for chat in chats:
        for turn in (n for n, message in enumerate(chat) if message["role"] == "assistant"):
            prompt = tokenizer.apply_chat_template(chat[:turn], add_generation_prompt=True)["input_ids"]
            ids = torch.tensor(tokenizer.apply_chat_template(chat[: turn + 1])["input_ids"][:-1])
            logits = model(ids[None]).logits[0, len(prompt) - 1 : -1]
            total += torch.nn.functional.cross_entropy(logits, ids[len(prompt) :], reduction="sum").item()
            count += len(logits)
    return pytest.approx(total / count, rel=1e-5)


@pytest.fixture(scope="module")
def taught(settings, tmp_path_factory):
    """Settings that teach an untied model two markers for which it has no rows."""
    folder = tmp_path_factory.mktemp("base")
    tiny.write_tokenizer(folder)
    tiny.write_model(folder, vocab_size=load_tokenizer(TokenizerConfig(str(folder))).vocab_size)
    (folder / "new.txt").write_text(NEW_MARKERS)
    return [*settings, f"model.path={folder}", f"tokenizer.chat_template={folder / 'new.txt'}"]


def test_the_adapter_and_the_merged_model_are_the_trained_model(settings, tiny_model, tmp_path):
    base, run = shutil.copytree(tiny_model, tmp_path / "base"), tmp_path / "run"
    output = succeed(*settings, f"model.path={base}", "lora.dropout=0.1", f"output_dir={run}", script=LORA)
    assert "new to the model" not in output and "Warning" not in output
    lines = read_metrics(run)
    assert lines[-1]["eval_loss"] < lines[0]["initial_eval_loss"] - 0.1
    assert all(line["computed_tokens"] == line["valid_tokens"] for line in lines)
    model = AutoModelForCausalLM.from_pretrained(base)
    assert lines[0]["initial_eval_loss"] == held_out_loss(model, base, settings)
    adapted = PeftModel.from_pretrained(model, run / "adapter")
    for model in (adapted, AutoModelForCausalLM.from_pretrained(run / "model")):
        assert lines[-1]["eval_loss"] == held_out_loss(model, run / "adapter", settings)
    assert all("lora_" in name for name in load_file(next(run.glob("checkpoints/*/shard-*"))))

    moved = base.rename(tmp_path / "moved")
    assert "--base" in refuse(run, tmp_path / "out", script=EXPORT)
    assert "--base" in refuse(run, tmp_path / "out", "--base", run / "model", script=EXPORT)
    succeed(run, tmp_path / "out", "--base", moved, script=EXPORT)
    torch.testing.assert_close(load_file(tmp_path / "out/model.safetensors"), read_weights(run))
    adapted = AutoModelForCausalLM.from_pretrained(tmp_path / "out/adapter")
    assert lines[-1]["eval_loss"] == held_out_loss(adapted, run / "adapter", settings)


@pytest.mark.parametrize("quantize", ["null", "nf4"])
@pytest.mark.slow_after(1)
def test_new_tokens_are_trained_alike_on_any_ranks_and_across_a_stop(taught, tmp_path, quantize):
    settings = [*taught, f"lora.quantize={quantize}", "lora.rank=3"]
    one, moving = tmp_path / "one", tmp_path / "moving"
    output = succeed(*settings, f"output_dir={one}", script=LORA)
    assert "<start_of_turn> <|end|>" in output and "torchao" not in output
    stop = in_step(4, "os.kill(os.getpid(), signal.SIGTERM)")
    job = Job(*settings, "batch.pack_tokens=90", f"output_dir={moving}", ranks=2, script=LORA, before=stop)
    assert job.wait() == [143, 143], job.output
    assert "lora.alpha" in refuse(*settings, "lora.alpha=1", f"output_dir={moving}", script=LORA)
    assert "Resuming" in succeed(*settings, f"output_dir={moving}", script=LORA)
    assert_same_run(moving, one)

    loss = read_metrics(one)[-1]["eval_loss"]
    assert loss == held_out_loss(AutoModelForCausalLM.from_pretrained(one / "model"), one / "model", taught)
    end = AutoTokenizer.from_pretrained(one / "adapter").convert_tokens_to_ids("<|end|>")
    assert end in GenerationConfig.from_pretrained(one / "adapter").eos_token_id
    if quantize == "null":
        adapted = AutoPeftModelForCausalLM.from_pretrained(one / "adapter")
        assert loss == held_out_loss(adapted, one / "adapter", taught)


def test_new_rows_start_from_the_mean(taught):
    cfg = load_shipped_config(None, taught)
    architecture = fitted(cfg.model.path, load_tokenizer(cfg.tokenizer))
    grown, base = PackedModel(architecture).materialize("cpu"), load_model(cfg.model.path)
    load_weights(grown, cfg.model.path)
    for name in (EMBEDDING, HEAD):
        rows = base.get_parameter(name)
        torch.testing.assert_close(
            grown.get_parameter(name), torch.cat([rows, rows.mean(dim=0).expand(2, -1)])
        )


def test_full_sft_grows_the_vocabulary_and_boosts_the_new_rows_on_any_ranks(taught, tmp_path):
    one, two = tmp_path / "one", tmp_path / "two"
    succeed(*taught, "optimizer.lr=2e-5", f"output_dir={one}")
    succeed(*taught, "optimizer.lr=2e-5", f"output_dir={two}", ranks=2)
    assert_same_run(two, one, tolerance=1e-3)
    base = load_model(load_shipped_config(None, taught).model.path).head.weight
    head = AutoModelForCausalLM.from_pretrained(one / "model").lm_head.weight
    assert (head[:-2] - base).abs().max() < 9 * 2e-5
    assert (head[-1] - base.mean(dim=0)).norm() > 0.2 * base.norm(dim=1).mean()


@pytest.mark.parametrize("ranks", [1, 2])
def test_full_sft_boosts_new_rows_with_bf16_weights_too(taught, tmp_path, ranks):
    options = ["optimizer.lr=2e-5", "train.bf16_weights=true", f"output_dir={tmp_path}"]
    assert "new to the model: <start_of_turn> <|end|>" in succeed(*taught, *options, ranks=ranks)
    base, weights = (
        load_model(load_shipped_config(None, taught).model.path).head.weight,
        read_weights(tmp_path),
    )
    assert (weights[HEAD][-1] - base.mean(dim=0)).norm() > 0.2 * base.norm(dim=1).mean()
    matrix = weights["model.layers.0.mlp.up_proj.weight"]
    assert matrix.equal(matrix.bfloat16().float())


@pytest.mark.parametrize(
    ("name", "token", "like", "untrained"),
    [
        (EMBEDDING, 1, 300, [1]),
        (EMBEDDING, 2, None, [2]),
        (HEAD, 2, 300, [2]),
        (HEAD, 1, 300, []),
        (EMBEDDING, 0, 300, []),
    ],
)
def test_a_marker_is_untrained_where_its_row_is_near_zero_or_another(tmp_path, name, token, like, untrained):
    tiny.write_tokenizer(tiny.write_model(tmp_path))
    weights = load_file(tmp_path / "model.safetensors")
    weights[name][token] = 0.01 * weights[name][token] + (weights[name][like] if like else 0)
    save_file(weights, tmp_path / "model.safetensors")
    tokenizer = load_tokenizer(TokenizerConfig(str(tmp_path)))
    assert find_untrained(tmp_path, tokenizer) == untrained
    without_markers = tiny.batch_of([tiny.sample([5, 6])]).rows
    assert find_untrained(tmp_path, tokenizer, without_markers) == []


@pytest.mark.parametrize("tied", [True, False])
def test_a_stop_token_that_also_pads_is_not_untrained_for_its_zero_row(tmp_path, tied):
    tiny.write_tokenizer(tiny.write_model(tmp_path, pad_token_id=2, tie_word_embeddings=tied))
    assert not load_file(tmp_path / "model.safetensors")[EMBEDDING][2].any()
    tokenizer = load_tokenizer(TokenizerConfig(str(tmp_path)))
    assert find_untrained(tmp_path, tokenizer) == []


def test_new_tokens_take_spare_rows_and_another_models_tokenizer_grows_nothing(tiny_model, tmp_path):
    (tmp_path / "new.txt").write_text(NEW_MARKERS)
    tokenizer = load_tokenizer(TokenizerConfig(str(tiny_model), chat_template=str(tmp_path / "new.txt")))
    assert fitted(tiny_model, tokenizer).vocab_size == tiny.SHAPE["vocab_size"]
    assert fitted(tiny.write_model(tmp_path, vocab_size=100), tokenizer).vocab_size == 100
    new = [tokenizer.vocab_size - n for n in (2, 1)]
    assert find_untrained(tiny_model, tokenizer) == new


def test_the_tools_take_a_lora_config(taught, tmp_path):
    (tmp_path / "lora.yaml").write_text("lora:\n  dropout: 0.1\n")
    arguments = ["--config", tmp_path / "lora.yaml", *taught]
    assert "is valid" in succeed(*arguments, "--validate", script=LORA)
    assert "in the cache" in succeed(*arguments, script=ROOT / "tools/prepare.py")
    assert "13" in succeed(*arguments, script=ROOT / "tools/inspect_lengths.py")
    output = succeed(*arguments, script=ROOT / "tools/verify.py")
    assert "LoRA's gradients" in output and "PASSED" in output


def test_a_target_that_cannot_be_adapted_is_refused_before_the_data(settings, tmp_path):
    output = refuse(*settings, "lora.target_modules=[norm]", script=LORA, cwd=tmp_path)
    assert "lora.target_modules" in output and "rows read" not in output


@pytest.mark.parametrize(
    "setting",
    [
        "lora.rank=0",
        "lora.dropout=1",
        "lora.target_modules=[]",
        "lora.quantize=int4",
        "model.init=random",
        "train.float8=true",
    ],
)
def test_settings_that_cannot_work_are_refused_by_name(settings, setting):
    with pytest.raises(UserError, match=setting.partition("=")[0]):
        load_shipped_config(None, [*settings, "lora.quantize=nf4", setting])
