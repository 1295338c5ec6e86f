"""Where a step's time goes, from the spans that the trainer and the router mark."""

import json
from collections import Counter
from pathlib import Path

from torch.autograd import DeviceType
from torch.profiler import profile

STEP = "step"
PHASES = ("data", "forward", "backward", "optimizer ", "communication", "diagnostics")
DEVICE_WORK = ("kernel", "gpu_memcpy", "gpu_memset")  # not "gpu_user_annotation", which spans the gaps too
PRODUCTS = (
    "aten::mm",
    "aten::bmm",
    "aten::addmm",
    "aten::baddbmm",
    "aten::_scaled_mm",
    "mkldnn::_linear",
    "aten::mkldnn",
)


def idle_share(path: Path) -> float | None:
    """The share of a Chrome trace's steps in which no stream of the card ran a kernel or a copy; None if none did."""
    events = json.loads(path.read_text(encoding="utf-8", errors="replace"), strict=False)["traceEvents"]
    span = next(event for event in events if (event.get("cat"), event.get("name")) == ("user_annotation", STEP))
    work = sorted((event["ts"], event["ts"] + event["dur"]) for event in events if event.get("cat") in DEVICE_WORK)
    busy, reached = 0.0, span["ts"]
    for start, end in work:
        end = min(end, span["ts"] + span["dur"])
        busy += max(0, end - max(start, reached))
        reached = max(reached, end)
    return 1 - busy / span["dur"] if work else None


def phase_table(trace: profile, steps: int, on_gpu: bool) -> str:
    """Milliseconds a step in each phase. On a GPU these are its kernels' times, which may overlap."""
    spent: Counter[str] = Counter()
    for event in trace.events() or []:
        if event.device_type != DeviceType.CPU:
            continue
        microseconds = event.device_time_total if on_gpu else event.cpu_time_total
        if event.name == STEP:
            spent[STEP] += event.cpu_time_total
        elif event.name.startswith(PHASES):
            spent[event.name] += microseconds
        elif on_gpu and event.name.startswith("autograd::engine::evaluate_function"):
            spent["backward"] += microseconds  # a GPU's backward pass runs on another thread, outside its span
        elif event.name.startswith(PRODUCTS):
            spent["products"] += event.self_device_time_total if on_gpu else event.self_cpu_time_total
    whole, products = spent.pop(STEP), spent.pop("products", 0)
    rows = {**spent, "other": max(0, whole - spent.total()), "whole step": whole, "matrix products in it": products}
    lines = [f"{name:<34}{time / steps / 1000:>9.2f}{time / whole:>8.0%}" for name, time in rows.items()]
    return "\n".join([f"{'phase':<34}{'ms a step':>9}{'share':>8}", *lines])
