"""Turn a checkpoint into a Hugging Face folder, with its tokenizer, chat template and stop tokens."""

from pathlib import Path

from packtune.atomic import UNFINISHED, UPDATE
from packtune.commands.entry import friendly_errors
from packtune.errors import ArgumentParser, UserError, printable
from packtune.launch import keep_freed_memory
from packtune.shipped import user_path
from packtune.training.run.checkpoint import find_checkpoint
from packtune.training.run.export import export_checkpoint


def require_empty(dest: Path) -> None:
    held = [path for path in dest.glob("*") if not path.name.endswith((UNFINISHED, "lost+found"))]
    was_killed = (dest / UPDATE).exists()  # Then it may hold some files of that export.
    if dest.is_file() or (held and not was_killed):
        raise UserError(f"{dest} exists and is not an empty folder. Name a new folder.")


def main() -> None:
    parser = ArgumentParser(prog="packtune export", description=__doc__)
    parser.add_argument("checkpoint", metavar="CHECKPOINT", help="or a run, for its latest")
    parser.add_argument("dest", metavar="DEST", help="a new or empty folder")
    parser.add_argument("--base", metavar="MODEL", help="for LoRA: where the base model is, if it has moved")
    parser.add_argument("--dtype", choices=["bf16", "fp16", "fp32"], help="default: the run's export.dtype")
    args = parser.parse_args()
    keep_freed_memory()
    checkpoint = find_checkpoint(Path(user_path(args.checkpoint)).expanduser())
    require_empty(dest := Path(user_path(args.dest)).expanduser())
    export_checkpoint(checkpoint, dest, args.base and user_path(args.base), args.dtype)
    print(printable(f"Exported {checkpoint} to {args.dest}"))


if __name__ == "__main__":
    with friendly_errors():
        main()
