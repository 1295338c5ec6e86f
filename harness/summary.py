"""How a run ended, in figures and in words."""

import math
import os
import shlex
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

RISE = 0.05  # of a final validation loss over the run's lowest, which is more than noise


def outcome(rows: Sequence[Mapping[str, Any]], status: str, target: float | None) -> dict[str, Any]:
    """The summary's figures. Only a finished run whose final loss is at or under the target has met it."""
    last = rows[-1] if rows else {"step": 0, "tokens": 0, "train_seconds": 0.0}
    validations = [row for row in rows if "val_loss" in row]
    val_loss = validations[-1]["val_loss"] if validations and status != "diverged" else None
    crossing: Mapping[str, Any] = {}
    if status == "finished" and target is not None and val_loss is not None and val_loss <= target:
        crossing = next(row for row in validations if row["val_loss"] <= target)
    return {
        "status": status,
        "steps": last["step"],
        "tokens": last["tokens"],
        "val_loss": val_loss,
        "train_seconds": last["train_seconds"],
        "tokens_per_second": last["tokens"] / last["train_seconds"] if last["train_seconds"] else None,
        "target_loss": target,
        "steps_to_target": crossing.get("step"),
        "seconds_to_target": crossing.get("train_seconds"),
    }


def bits_per_nat(summary: Mapping[str, Any]) -> float | None:
    """The factor from a run's validation loss to bits per byte, if the size of its text is known."""
    return summary["val_tokens"] / summary["val_bytes"] / math.log(2) if summary.get("val_bytes") else None


def resume_advice(folder: Path) -> str:
    """The command that resumes `folder`, launched as this process was, and quoted for a shell."""
    program, environment, where = sys.argv[0], os.environ, ""
    if program.endswith("train_gpt.py"):
        target = [program]
    else:
        target = [program, "train"] if program.endswith(".zip") else ["-m", "gpt_speedrun.scripts", "train"]
    words = [sys.executable, *target]
    if "LOCAL_WORLD_SIZE" in environment:
        options = ["--nproc_per_node", environment["LOCAL_WORLD_SIZE"]]
        if (nodes := environment.get("GROUP_WORLD_SIZE", "1")) != "1":
            options += ["--nnodes", nodes, "--node_rank", "0", "--master_addr", environment["MASTER_ADDR"]]
            where = " on this node, and with its own --node_rank on each of the others"
        words = [sys.executable, "-m", "torch.distributed.run", *options, *target]
    elif target[0] == "-m" and "SPEEDRUN_COMMAND" in environment:
        words = [environment["SPEEDRUN_COMMAND"], "train"]
    place = f"./{folder}" if str(folder).startswith("-") else str(folder)
    return f"To resume{where}:\n  {shlex.join([*words, place])}"


def cause(blew_up: Mapping[str, Any] | None) -> str:
    """Why a run went wrong, from that entry of its summary."""
    if not blew_up:
        return "The loss blew up. Try a lower learning rate."
    name, step, gain, blown = (blew_up[key] for key in ("parameter", "step", "gain", "blown"))
    size = "a norm that is not finite" if gain is None else f"a gain of {gain:.3g}"
    if not blown:
        return f"The loss blew up before any parameter; the largest was {name}, with {size}. Try a lower learning rate."
    others = f", as did {blown - 1} more" if blown > 1 else ""
    return f"{name} blew up first, to {size} at step {step}{others}. Try a lower learning rate for it."


def verdict(summary: Mapping[str, Any], folder: Path, rows: Sequence[Mapping[str, Any]] = ()) -> str:
    """How a run ended, and where it is. `rows` are its metrics."""
    steps, target, place = summary["steps"], summary["target_loss"], shlex.quote(str(folder))
    if summary["status"] == "diverged":
        return f"Diverged at step {steps}. {cause(summary.get('blew_up'))}\nRun folder: {place}"
    if summary["status"] == "interrupted":
        return f"Interrupted and saved at step {steps}. {resume_advice(folder)}"
    loss, seconds = summary["val_loss"], summary["train_seconds"]
    end = f"validation loss {loss:.4f} after {steps} steps and {seconds:.1f} s of training"
    if target is None:
        text = f"Finished, with no target set: {end}."
    elif summary["steps_to_target"] is None:
        text = f"Missed the target of {target:g}: {end}."
    else:
        first = f"step {summary['steps_to_target']}, {summary['seconds_to_target']:.1f} s"
        text = f"Met the target of {target:g} at {first}; {end}."
    if summary.get("blew_up") and summary["steps_to_target"] is None:
        text += f"\n{cause(summary['blew_up'])}"
    lowest, step = min(((row["val_loss"], row["step"]) for row in rows if "val_loss" in row), default=(loss, 0))
    if step and loss > lowest + RISE:
        text += f"\nThe loss rose from {lowest:.4f} at step {step}. If the text ran out, take fewer steps or add text."
    return f"{text}\nRun folder: {place}"
