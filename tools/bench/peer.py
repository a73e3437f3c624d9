"""Train with TRL, Unsloth or a bare loop on transformers' model, and write one line of metrics per step.

train.py starts this, perhaps in another environment, which needs only `packtune.launch` of ours.
"""

import argparse
import json
import os
import time
from pathlib import Path
from typing import Any

from packtune.launch import keep_freed_memory

LINEAR_LAYERS = [f"{name}_proj" for name in ("q", "k", "v", "o", "gate", "up", "down")]


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("library", choices=["trl", "unsloth", "transformers"])
    parser.add_argument("--model", required=True)
    parser.add_argument("--data", required=True, help="JSONL, trained in its order")
    parser.add_argument("--output", type=Path, required=True)
    parser.add_argument("--rows", type=int, required=True, help="rows in a step")
    parser.add_argument("--lr", type=float, required=True)
    parser.add_argument(
        "--rows-per-pass", type=int, default=1, help="joined; for transformers, sorted and padded"
    )
    parser.add_argument("--padded", action="store_true", help="do not join rows, as a hybrid needs")
    parser.add_argument("--weights", choices=["bfloat16", "float32"], default="bfloat16")
    parser.add_argument("--precision", choices=["bf16", "fp32"], default="bf16")
    parser.add_argument("--attention", choices=["sdpa", "eager", "varlen"], default="sdpa")
    parser.add_argument("--pad-to", type=int, help="round each pass up, so that the same shapes recur")
    parser.add_argument("--lora", type=int, metavar="RANK", help="adapters on all linear layers")
    parser.add_argument("--chunk", type=int, help="of a hybrid's scan")
    parser.add_argument("--compile", action="store_true")
    parser.add_argument("--compile-layers", action="store_true", help="much quicker to start than --compile")
    parser.add_argument("--liger", action="store_true")
    return parser.parse_args()


def varlen_attention(module: Any, q: Any, k: Any, v: Any, mask: Any, **given: Any) -> tuple[Any, None]:
    """torch's flash kernel for transformers, on joined rows [1, heads, tokens, size] without a window."""
    import torch
    from torch.nn.attention.varlen import varlen_attn

    bounds, longest = given["cu_seq_lens_q"], int(given["max_length_q"])
    if q.is_cpu:  # Only to rehearse, since the kernel needs a GPU.
        rows = torch.bucketize(torch.arange(q.shape[2]), bounds, right=True)
        mask = (rows[:, None] == rows).tril()
        return torch.nn.functional.scaled_dot_product_attention(q, k, v, mask, enable_gqa=True).transpose(
            1, 2
        ), None
    q, k, v = (x[0].transpose(0, 1).to(v.dtype) for x in (q, k, v))
    flags: dict[str, Any] = {"enable_gqa": True} if "enable_gqa" in (varlen_attn.__kwdefaults__ or ()) else {}
    output: Any = varlen_attn(q, k, v, bounds, bounds, longest, longest, window_size=(-1, 0), **flags)
    return output[None], None


def compile_layers(model: Any) -> None:
    import torch

    torch._dynamo.config.recompile_limit = 64
    model.loss_function = torch.compile(model.loss_function, dynamic=True)
    for layer in model.model.layers:
        layer.compile(dynamic=True)


def load_model(args: argparse.Namespace) -> tuple[Any, Any]:
    if args.library == "unsloth":
        os.environ.update(UNSLOTH_DISABLE_STATISTICS="1", UNSLOTH_AUTO_INSTALL="0")
        os.environ["UNSLOTH_BF16_STOCHASTIC_ROUNDING"] = "0"  # Quicker, though it loses small updates.
        from unsloth import FastLanguageModel  # It must be imported before TRL, which it patches.
    import torch
    from transformers import AttentionInterface, AutoModelForCausalLM, AutoTokenizer

    AttentionInterface.register("varlen", varlen_attention)
    dtype = getattr(torch, args.weights)
    lora: dict[str, Any] = {
        "r": args.lora,
        "lora_alpha": 2 * (args.lora or 0),
        "target_modules": LINEAR_LAYERS,
    }
    if args.library != "unsloth":
        chunk = {"chunk_size": args.chunk} if args.chunk else {}
        model: Any = AutoModelForCausalLM.from_pretrained(
            args.model, dtype=dtype, attn_implementation=args.attention, **chunk
        )
        if args.compile_layers:
            compile_layers(model)
        if args.lora:
            from peft import LoraConfig, get_peft_model

            model = get_peft_model(model, LoraConfig(**lora, task_type="CAUSAL_LM"))
        return model, AutoTokenizer.from_pretrained(args.model)
    model, tokenizer = FastLanguageModel.from_pretrained(
        args.model,
        max_seq_length=8192,
        dtype=dtype,
        load_in_4bit=False,
        full_finetuning=not args.lora,
        use_gradient_checkpointing=False,
        attn_implementation=args.attention,
    )
    if args.lora:
        model = FastLanguageModel.get_peft_model(model, **lora, use_gradient_checkpointing=False)
    return model, tokenizer


def write_metrics(folder: Path, started: float, **metrics: Any) -> None:
    with (folder / "metrics.jsonl").open("a") as file:
        print(json.dumps({**metrics, "step_time": time.perf_counter() - started}), file=file)


def bare_loop(model: Any, args: argparse.Namespace) -> None:
    """Rows are padded, never joined: a hybrid's state would run on from one into the next."""
    import torch

    def padded(rows: list[dict[str, list[int]]], key: str, filler: int) -> torch.Tensor:
        width = max(len(row[key]) for row in rows)
        width += -width % (args.pad_to or 1)
        return torch.tensor([row[key] + [filler] * (width - len(row[key])) for row in rows])

    if args.compile:
        compile_layers(model)
    optimizer = torch.optim.AdamW(model.train().parameters(), args.lr, weight_decay=0, fused=True)
    data = [json.loads(line) for line in Path(args.data).read_bytes().splitlines()]
    args.output.mkdir()
    for first in range(0, len(data), args.rows):
        started, loss = time.perf_counter(), 0.0
        step = sorted(data[first : first + args.rows], key=lambda row: len(row["labels"]))
        trained = sum(label != -100 for row in step for label in row["labels"][1:])
        for row in range(0, len(step), args.rows_per_pass):
            rows = step[row : row + args.rows_per_pass]
            # Padding follows the tokens, so it needs no mask.
            ids, labels = padded(rows, "input_ids", 0), padded(rows, "labels", -100)
            with torch.autocast("cpu", enabled=args.precision == "bf16"):  # Else the scan is in fp32.
                share = model(ids, labels=labels, num_items_in_batch=torch.tensor(trained)).loss
            share.backward()
            loss += share.item()
        grad_norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0).item()
        optimizer.step()
        optimizer.zero_grad()
        write_metrics(args.output, started, loss=loss, grad_norm=grad_norm)


def main(args: argparse.Namespace) -> None:
    keep_freed_memory()
    model, tokenizer = load_model(args)
    model.config.use_cache = False  # With a cache, joined rows would see each other.
    if args.library == "transformers":
        bare_loop(model, args)
        return
    import torch
    from datasets import load_dataset
    from transformers import TrainerCallback
    from trl import SFTConfig, SFTTrainer  # type: ignore[attr-defined]

    class Metrics(TrainerCallback):
        started = 0.0

        def on_step_begin(self, *_: Any, **__: Any) -> None:
            self.started = time.perf_counter()

        def on_log(self, *_: Any, **given: Any) -> None:
            peak = torch.cuda.max_memory_allocated() / 1e9 or None
            write_metrics(args.output, self.started, **given["logs"], peak_memory_gb=peak)

    config = SFTConfig(
        output_dir=str(args.output),
        per_device_train_batch_size=args.rows_per_pass,
        gradient_accumulation_steps=args.rows // args.rows_per_pass,
        padding_free=(args.rows_per_pass > 1 and not args.padded) or args.attention == "varlen",
        pad_to_multiple_of=args.pad_to,
        max_length=None,
        train_sampling_strategy="sequential",
        num_train_epochs=1,
        learning_rate=args.lr,
        lr_scheduler_type="constant",
        warmup_steps=0,
        weight_decay=0.0,
        optim="adamw_torch_fused",
        bf16=args.precision == "bf16",
        use_cpu=not torch.cuda.is_available(),
        gradient_checkpointing=False,
        torch_compile=args.compile,
        router_aux_loss_coef=0.0,  # or Granite 4's dense models fail
        use_liger_kernel=args.liger,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
    )
    data = load_dataset("json", data_files=args.data, split="train", cache_dir=str(args.output / "cache"))
    SFTTrainer(
        model, args=config, train_dataset=data, processing_class=tokenizer, callbacks=[Metrics()]
    ).train()


if __name__ == "__main__":
    main(parse_arguments())
