"""What to say about a key that is no setting: our name for another trainer's, or the one spelt most alike."""

import re
from collections.abc import Collection
from difflib import SequenceMatcher, get_close_matches

NEEDLESS = "packtune needs no such setting. Remove it."
LACKING = "packtune does not have this feature."
# Sections that only some recipes take, each with the recipe that it stands for. The first counts most.
RECIPE_OF = {
    "dpo": "dpo",
    "teacher": "distill",
    "distill": "distill",
    "recipe": "pretrain",
    "lora": "lora_sft",
}
# Keys of axolotl, TRL, peft and transformers -> "setting", "setting: A note." or "A note."
# A pattern matches in any section, unless it starts with ^. Earlier ones count first.
OTHER_NAMES = {
    "base_model|(base_)?model_name(_or_path)?": "model.path",
    "tokenizer_config|tokenizer_name.*": "tokenizer.path",
    "chat_template(_path|_jinja)?": "tokenizer.chat_template: It is a Jinja file, or chatml.",
    "^tokens|.*special_tokens|.*token_indices": "tokenizer.special_tokens: It lists the tokens to add.",
    "(pad|bos|eos|eot)_tokens?": "Nothing is padded, and the template gives the stop token. Remove it.",
    "datasets?|dataset_(name|mixer|splits|train_split)|(pre)?train(ing)?_dataset": "data.train",
    "(test|eval)_datasets?|dataset_test_split": "data.eval",
    "val_set_size|test_split_size": "data.eval_share",
    "dataset_prepared_path": "data.cache_dir",
    "dataset_text_field|field_.*": "data.train: Its entries take columns, as in {text: body}.",
    "default_system_message": "data.train: Its entries take a system_prompt.",
    "sequence_len|max_(seq_len(gth)?|length|prompt_len(gth)?)": "data.max_length",
    "excess_length_strategy|truncation_mode": "data.truncate: Or set data.drop_long_sequences.",
    "train_on_inputs?|roles_to_train|(assistant|completion)_only_loss": "data.train_on",
    "shuffle_.*": "data.shuffle",
    ".*sample_packing.*|^(eval_)?packing.*|.*padding_free|pad_to_.*": "Rows are always packed. Remove it.",
    ".*(eval|ref|find)_(batch_size|accumulation_steps)|gradient_checkpointing_kwargs|tf32": NEEDLESS,
    ".*batch_size|.*accumulation.*": "batch.size: It counts the rows of a whole step, over all ranks.",
    "learning_rate": "optimizer.lr",
    "lr_scheduler(_type)?": "optimizer.schedule",
    "lr_scheduler_kwargs|.*min_lr.*": "optimizer.min_lr: It is a rate, not a ratio. See optimizer.decay too.",
    ".*warmup_(steps|ratio)": "optimizer.warmup",
    "adam_beta[12]": "optimizer.betas",
    "adam_epsilon": "optimizer.eps",
    "optim": "optimizer.state: The optimizer is always AdamW.",
    "num_(train_)?epochs": "train.epochs",
    "max_steps": "train.steps",
    "evals_per_epoch|eval(uation)?_(steps|strategy)": "train.eval_every: It is steps, or as in 0.25epoch.",
    "saves_per_epoch|save_(steps|strategy)": "checkpoint.every: It is steps, or as in 0.25epoch.",
    "save_total_limit": "checkpoint.keep",
    "load_best_.*|.*_best_model|greater_is_better": "train.eval_every: With it, best/ has the lowest loss.",
    "early_stopping_patience": "train.patience",
    ".*resume_from_checkpoints?": "To resume, give the same command. train.branch_from starts a new run.",
    "unfrozen_parameters": "train.freeze: It lists the weights that are not trained, as glob patterns.",
    "qat|weight_dtype": "train.qat: It is int4 or int8.",
    "bf16|fp16|b?float(16|32)|.*dtype": "train.precision",
    "fp8": "train.float8",
    "(gradient|.*activation)_checkpointing": "train.activation_checkpointing",
    "torch_compile": "train.compile",
    "full_determinism": "train.deterministic",
    ".*_attention|flash_attn.*|attn_implementation": "The attention kernel is chosen. Remove it.",
    "fsdp.*|deepspeed|ddp.*|dp_.*_size": "Ranks always shard the model. See --nproc and parallel.replicas.",
    "report_to|use_(wandb|tensorboard)": "log.wandb_project: Or set log.tensorboard.",
    "wandb_(entity|mode)": "Set wandb's own environment variable, such as WANDB_ENTITY.",
    "run_name|wandb_(name|run_id)": "A run is named after its output_dir.",
    "generate_samples|num_generation_samples|generate_during_eval": "log.samples",
    "^adapter|use_peft|peft_config": "lora_sft trains adapters. So do dpo and distill, given lora.rank.",
    "(lora_)?r": "lora.rank",
    "(lora_)?target_(modules|linear|parameters)": "lora.target_modules",
    "(lora_)?modules_to_save": "lora.target_modules: There embed_tokens and lm_head get adapters.",
    ".*use_rslora": "lora.rslora",
    "lora_model_dir": "lora.adapter",
    "load_in_[48]bit|.*bnb_.*": "lora.quantize: Its only type is nf4.",
    "^rl": "The recipe chooses the objective. Run dpo, whose dpo.loss is sigmoid, ipo, simpo or orpo.",
    "(rl_|dpo_)?beta|orpo_alpha": "dpo.beta",
    "(dpo_)?loss_type": "dpo.loss",
    "simpo_gamma": "dpo.margin",
    "[rc]po_alpha|(dpo_)?loss_weights": "dpo.cross_entropy: No other loss can be added.",
    "teacher_model(_name_or_path)?": "teacher.path",
    "(kd_)?beta": "distill.kl: 0 is forward, and 1 is reverse.",
    "(kd_)?temperature": "distill.temperature",
    "kd_(ce_)?alpha": "distill.cross_entropy: The KL has the rest of the loss.",
    "lmbda|seq_kd|^max_new_tokens|.*vllm.*": "packtune trains on the rows' answers and samples none.",
    "trust_remote_code": "packtune runs no code from a model's folder. Remove it.",
    ".*(dora|neftune|loraplus|relora|offload|_pattern|layers_to_|hub|watchdog|tensor_parallel).*": LACKING,
    "(lora_)?bias|ld_alpha|label_smoothing_factor|optim_.*|.*revision.*|wandb_(watch|log_model)": LACKING,
    "kto_.*|.*(reward|ref)_model.*|processor_type|save_(first_step|only_model)|eval_max_new_.*": LACKING,
    ".*(liger|kernel|plugins|logging_|dataloader_|num_proc|_columns|_ref_log_probs|group_by).*": NEEDLESS,
    "(cut|chunked)_cross_entropy|log_level|.*num_workers|overwrite_output_dir|save_safetensors": NEEDLESS,
    "strict|do_(train|eval)|(model|tokenizer|(lora_)?task)_type|(context|sequence)_parallel.*": NEEDLESS,
}


def advice(key: str, settings: Collection[str]) -> str:
    """A sentence about `key`, which is not among this recipe's `settings`."""
    key = key.lower()[:100]  # Comparing long text is slow.
    if misspelt := get_close_matches(key, settings, n=1, cutoff=0.9):
        return f"Did you mean {misspelt[0]}?"
    elsewhere = []
    for text in (text for other, text in OTHER_NAMES.items() if re.fullmatch(rf"(.*\.)?({other})", key)):
        setting, _, note = text.partition(": ")
        if " " in setting:
            return text
        if setting in settings:
            return f"Did you mean {setting}? {note}".strip()
        if recipe := RECIPE_OF.get(setting.partition(".")[0]):
            elsewhere.append(f"The {recipe} recipe has {setting}.")
    return " ".join(elsewhere) or _closest_setting(key, settings)


def _closest_setting(key: str, settings: Collection[str]) -> str:
    def likeness(known: str) -> float:
        """From 0 to 3. The last part counts most, since a key is often put in the wrong section."""
        last_parts = SequenceMatcher(None, key.rpartition(".")[2], known.rpartition(".")[2]).ratio()
        return 2 * last_parts**2 + SequenceMatcher(None, key, known).ratio()

    best = max(settings, key=likeness)
    return f"Did you mean {best}?" if likeness(best) >= 1.6 else "docs/configuration.md lists the settings."
