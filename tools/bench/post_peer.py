"""As peer.py, with TRL's DPOTrainer or, given --teacher, its GKDTrainer on the rows' own answers."""

import argparse
import copy
import sys
import time
from typing import Any

from peer import load_model, parse_arguments, write_metrics

from packtune.launch import keep_freed_memory


def main(args: argparse.Namespace, teacher_path: str | None) -> None:
    keep_freed_memory()
    model, tokenizer = load_model(args)  # before TRL is imported, which Unsloth patches
    import torch
    from datasets import Dataset
    from transformers import DataCollatorForSeq2Seq, TrainerCallback

    class Clock(TrainerCallback):
        def on_step_begin(self, *_: Any, **__: Any) -> None:
            self.started = time.perf_counter()

        def on_log(self, *_: Any, logs: Any = None, **__: Any) -> None:
            write_metrics(args.output, self.started, **logs)

    options: dict[str, Any] = {"output_dir": str(args.output), "max_length": None, "num_train_epochs": 1}
    options |= {"per_device_train_batch_size": args.rows_per_pass, "train_sampling_strategy": "sequential"}
    options |= {"gradient_accumulation_steps": args.rows // args.rows_per_pass, "optim": "adamw_torch_fused"}
    options |= {"learning_rate": args.lr, "lr_scheduler_type": "constant", "warmup_steps": 0}
    options |= {"bf16": args.precision == "bf16", "use_cpu": not torch.cuda.is_available()}
    options |= {"gradient_checkpointing": False, "torch_compile": args.compile, "weight_decay": 0.0}
    options |= {
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": "none",
        "use_liger_kernel": args.liger,
    }
    data = Dataset.from_json(args.data, cache_dir=str(args.output / "cache"))
    given = {"train_dataset": data, "processing_class": tokenizer, "callbacks": [Clock()]}
    frozen: Any = None  # With adapters, DPO's reference is the model without them.
    if teacher_path or not args.lora:
        other = copy.copy(args)
        other.model, other.lora = teacher_path or args.model, 0
        frozen = load_model(other)[0].requires_grad_(False)
    for each in filter(None, (model, frozen)):
        each.config.use_cache = False
    if teacher_path:
        from trl.experimental.gkd import GKDConfig, GKDTrainer

        config = GKDConfig(lmbda=0.0, beta=0.0, temperature=1.0, **options)  # forward KL, with no sampling
        collator = DataCollatorForSeq2Seq(tokenizer, pad_to_multiple_of=args.pad_to)
        GKDTrainer(model, frozen, args=config, data_collator=collator, **given).train()
    else:
        from trl import DPOConfig, DPOTrainer  # type: ignore[attr-defined]

        class OnTokens(DPOTrainer):
            def _prepare_dataset(self, dataset: Any, *_: Any, **__: Any) -> Any:
                return dataset  # It holds the very tokens that packtune trains.

        OnTokens(model, frozen, args=DPOConfig(pad_to_multiple_of=args.pad_to, **options), **given).train()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--teacher")
    own, sys.argv[1:] = parser.parse_known_args()
    main(parse_arguments(), own.teacher)
