import json
from functools import partial

import pytest
import torch
from model.helpers import count_flops, lora_model, one_at_a_time, update, with_input_gradient
from peft import PeftModel
from safetensors.torch import save_file
from tiny import batch_of, random_samples, sample, write_model
from transformers import AutoModelForCausalLM

from packtune.config.batch import BatchConfig
from packtune.config.model import LoraConfig
from packtune.kernels.nf4 import NF4Matrix
from packtune.kernels.quiet import import_torchao
from packtune.model.cost import step_flops
from packtune.model.lora.peft import adapter_config, peft_tensors
from packtune.model.packed import compile_layers
from packtune.model.weights import load_model, open_weights
from packtune.packing.pack import filler, pack, pad
from packtune.packing.step import pack_step

SAMPLES = [*random_samples([37, 2, 60]), sample([1, 5, 2, 7, 2, 9]), sample([1, 5, 2, 7, 8])]


def saved_for_backward(model, packed):
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        model(packed).backward()
    model.zero_grad()
    return saved


def weight_copies(model, packed):
    """What is kept for backward that has the size of a frozen matrix, and is not the matrix itself."""
    sizes = {(matrix.inputs, matrix.outputs) for matrix in model.architecture.matrices}
    shapes = sizes | {size[::-1] for size in sizes}
    own = {weight.data_ptr() for weight in model.parameters()}
    return [t for t in saved_for_backward(model, packed) if t.shape in shapes and t.data_ptr() not in own]


@pytest.mark.parametrize(
    ("architecture", "tokens", "settings"),
    [
        ({"tie_word_embeddings": True}, [], {}),
        ({"tie_word_embeddings": True, "model_type": "qwen2"}, [1, 2], {"rank": 3, "alpha": 5}),
        (
            {"attention_bias": True, "mlp_bias": True},
            [2],
            {"target_modules": ["v_proj", "q_proj", "up_proj"]},
        ),
        ({"model_type": "qwen3", "head_dim": 16}, [], {"quantize": "nf4", "rank": 4}),
    ],
)
def test_logits_loss_and_gradients_match_peft(tmp_path, architecture, tokens, settings):
    base = str(write_model(tmp_path / "base", **architecture))
    model = lora_model(base, tokens, **settings)
    config = adapter_config(LoraConfig(**settings), model.architecture, tokens)
    tables, weights = (
        {model.architecture.embedding, model.architecture.head},
        open_weights(model.architecture, base),
    )
    rows = {name: weights[name]()[tokens] for name in tables if tokens}
    tensors = peft_tensors(model.architecture, model.trained_state(), rows)
    save_file(tensors, tmp_path / "adapter_model.safetensors")
    (tmp_path / "adapter_config.json").write_text(json.dumps(config))
    oracle = AutoModelForCausalLM.from_pretrained(base)
    for name, weight in oracle.named_parameters():
        if "quantize" in settings and name.endswith("proj.weight"):
            scales = min(256, weight.numel() // 64 & -(weight.numel() // 64))
            weight.data = import_torchao().quantization.to_nf4(weight.data, 64, scales).get_original_weight()
    oracle = PeftModel.from_pretrained(oracle, tmp_path, is_trainable=True)

    logits, _, (loss, theirs) = one_at_a_time(oracle, SAMPLES)
    expected = {
        name.removeprefix("base_model.model.")
        .replace(".default", "")
        .removesuffix(".weight")
        .replace("token_adapter.trainable_tokens_delta", "row_changes"): gradient
        for name, gradient in theirs.items()
    }
    assert all(gradient.count_nonzero() for gradient in expected.values())
    torch.testing.assert_close(model.logits(pack(SAMPLES)), logits, atol=1e-4, rtol=1e-4)
    for packed in (pack(SAMPLES), pack(SAMPLES, share_prefixes=True), pad(SAMPLES)):
        torch.testing.assert_close(update(model, [packed]), (loss, expected), atol=3e-4, rtol=1e-4)


def test_it_starts_as_the_base_model_and_filler_reaches_every_trained_weight(tiny_model):
    model = lora_model(tiny_model, [1, 2], moved=False)
    torch.testing.assert_close(model.logits(pack(SAMPLES)), load_model(str(tiny_model)).logits(pack(SAMPLES)))
    loss, gradients = update(model, [filler()])
    assert loss == 0 and gradients.keys() == model.trained_state().keys()


@pytest.mark.parametrize("quantize", [None, "nf4"])
def test_bf16_keeps_no_copy_of_a_frozen_matrix_and_stays_near_fp32(tiny_model, quantize):
    model = lora_model(tiny_model, [1, 2], torch.bfloat16, rank=3, quantize=quantize)
    for weight in model.parameters():
        assert weight.dtype == (torch.float32 if weight.requires_grad else torch.bfloat16)
    assert any("proj.weight" in name for name in model.state_dict()) == (quantize is None)
    assert not weight_copies(model, pack(SAMPLES))
    cast = load_model(str(tiny_model), torch.bfloat16)
    cast.decoder_layers[0].mlp.float()  # The search does find the copies that this makes.
    assert weight_copies(cast, pack(SAMPLES))
    _, expected = update(lora_model(tiny_model, [1, 2], rank=3, quantize=quantize), [pack(SAMPLES)])
    for name, gradient in update(model, [pack(SAMPLES)])[1].items():
        assert (gradient - expected[name]).norm() < 0.1 * expected[name].norm()


def test_dropout_acts_only_in_training_and_survives_recomputing(tiny_model):
    packed, model = pack(SAMPLES), lora_model(tiny_model, dropout=0.5)
    assert model(packed) != model(packed)
    updates = []
    for model.checkpoint_layers in (0, 2):
        torch.manual_seed(1)
        updates.append(update(model, [packed]))
    torch.testing.assert_close(*updates)
    torch.testing.assert_close(model.eval()(packed), lora_model(tiny_model)(packed))


@pytest.mark.parametrize("shape", [(192, 576), (256, 128), (10, 7)])
def test_nf4_takes_any_shape_and_rows_of_zeros(shape):
    weight = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    weight[3] = 0
    matrix = NF4Matrix(weight)
    assert (matrix.decoded() - weight).norm() < 0.1 * weight.norm()
    assert sum(part.nbytes for part in matrix.parts) < 0.53 * weight.numel() + 2300


def test_the_flop_count_is_what_the_matrix_products_cost(tiny_model, monkeypatch):
    monkeypatch.setattr(
        "packtune.kernels.linear.ONEDNN_TYPES", []
    )  # The counter knows only torch's products.
    model = with_input_gradient(lora_model(tiny_model, target_modules=["q_proj", "down_proj"]))
    step = pack_step(batch_of(SAMPLES), BatchConfig(pack_tokens=512))

    def linear_flops(model):
        with count_flops() as counter:
            update(model, step.packs)
        return counter.get_total_flops()

    saved = linear_flops(load_model(str(tiny_model))) - linear_flops(model)
    adapters = sum(weight.numel() for weight in model.trained_state().values())
    # The count takes the last MLP's adapter to see every token, and it sees only the trained ones.
    saved -= 6 * 16 * (48 + 32) * (step.computed_tokens - step.scored_tokens)
    assert step_flops(model.architecture, step) - step_flops(model.architecture, step, adapters) == saved


@pytest.mark.parametrize("quantize", [None, "nf4"])
@pytest.mark.slow
def test_compiled_lora_gives_the_same_update_without_recompiling_and_keeps_no_copy_of_a_matrix(
    tiny_model, monkeypatch, quantize
):
    # This backend traces and chooses what to keep as the default one does, and spares the C++ compiler.
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend="aot_eager"))
    torch.compiler.reset()
    eager, compiled = (lora_model(tiny_model, rank=3, quantize=quantize) for _ in range(2))
    compile_layers(compiled)
    assert not weight_copies(compiled, pack(SAMPLES))
    with torch.compiler.set_stance("fail_on_recompile"):
        for packed in (pack(random_samples([20, 12])), pack(SAMPLES, share_prefixes=True), filler()):
            torch.testing.assert_close(
                update(compiled, [packed]), update(eager, [packed]), atol=3e-4, rtol=1e-4
            )
    torch.compiler.reset()
