"""The few lines, and the plot, with which a run ends."""

from datetime import timedelta
from importlib.util import find_spec
from pathlib import Path
from statistics import fmean

from packtune.training.reporting.history import METRICS, Line, read_metrics
from packtune.training.state import RunState


def summarize(output_dir: Path, state: RunState = RunState()) -> str:
    """The closing text for the run in `output_dir`. Draws `metrics.png` there if matplotlib is installed."""
    lines = read_metrics(output_dir / METRICS)
    if not lines:
        return f"{output_dir / METRICS} holds no step."
    last, seconds = lines[-1], sum(line["step_time"] for line in lines)
    speed = sum(line["valid_tokens"] for line in lines) / (seconds or 1)
    memory = max(line["peak_memory_gb"] for line in lines)
    window = max(1, len(lines) // 10)  # One step's loss is noisy.
    start, end = (fmean(line["loss"] for line in part) for part in (lines[:window], lines[-window:]))
    facts = {
        "Steps": f"{last['step']:,} in {timedelta(seconds=round(seconds))}",
        "Tokens": f"{last['total_valid_tokens']:,}, of which {last['total_loss_tokens']:,} trained",
        "Speed": f"{speed:,.0f} tokens/s, peak memory {memory:.1f} GB",
        "Training loss": f"{start:.3f} -> {end:.3f}",
    }
    if held_out := held_out_losses(lines):
        ends = sorted({lines[0]["step"] - 1, latest := max(held_out)} & {*held_out})
        facts["Held-out loss"] = " -> ".join(f"{held_out[step]:.3f}" for step in ends)
        if latest < max(state.step, last["step"]):  # The recipe left its loop early.
            facts["Held-out loss"] += f" after step {latest:,}; the final model was not evaluated"
    if state.is_out_of_patience and state.step < state.steps:
        facts["Stopped early"] = (
            f"no new best in {state.misses} evaluations; {state.steps:,} steps were planned"
        )
    if find_spec("matplotlib"):
        plot(lines, output_dir / "metrics.png")
        facts["Plot"] = str(output_dir / "metrics.png")
    for name in ("model", "adapter"):
        if (output_dir / name).is_dir():
            facts[name.title()] = str(output_dir / name)
    if state.best_step and (output_dir / "best").is_dir():
        facts["Best model"] = (
            f"{output_dir / 'best'}: step {state.best_step:,}, held-out loss {state.best_loss:.3f}"
        )
    return "\n".join(f"{name:<14} {fact}" for name, fact in facts.items())


def held_out_losses(lines: list[Line]) -> dict[int, float]:
    """By the steps that were done."""
    losses = {lines[0]["step"] - 1: lines[0].get("initial_eval_loss")}
    losses |= {line["step"]: line.get("eval_loss") for line in lines}
    return {step: loss for step, loss in losses.items() if isinstance(loss, int | float)}


def plot(lines: list[Line], file: Path) -> None:
    from matplotlib.figure import Figure  # Not pyplot, which would look for a screen.
    from matplotlib.ticker import MaxNLocator

    steps = [line["step"] for line in lines]
    marker = "." if len(lines) < 50 else None
    figure = Figure(figsize=(10, 3.6), layout="constrained")
    loss, speed = figure.subplots(1, 2, sharex=True)
    loss.plot(steps, [line["loss"] for line in lines], marker=marker, label="training")
    if held_out := held_out_losses(lines):
        loss.plot(list(held_out), list(held_out.values()), "o--", label="held out")
    loss.set(title="Loss", xlabel="step")
    loss.legend()
    loss.xaxis.set_major_locator(MaxNLocator(integer=True))
    speeds = [line["valid_tokens_per_sec"] for line in lines]
    speed.plot(steps, speeds, marker=marker)
    speed.set(title="Valid tokens per second", xlabel="step", ylim=(0, 1.1 * max(speeds)))
    figure.savefig(file, dpi=120)
