"""Sets a process up to run fast on its device, and settles the `auto` settings by what the device can do."""

import ctypes
import logging
import os
import platform
import shutil
import sysconfig
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import torch

from .config import TrainConfig
from .errors import UsageError

M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3  # from glibc's malloc.h


def tune_process(deterministic: bool = False) -> None:
    """Call before any tensor work: worker threads copy the floating-point mode when they start."""
    torch.set_flush_denormal(True)
    if platform.libc_ver()[0] == "glibc":
        # Keep freed memory. Otherwise each step hands its buffers back to the kernel and faults them in again.
        libc = ctypes.CDLL(None)
        libc.mallopt(M_MMAP_THRESHOLD, 2**27)
        libc.mallopt(M_TRIM_THRESHOLD, 2**31 - 1)
    if deterministic:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        torch.use_deterministic_algorithms(True)


def choose_dtype(config: TrainConfig, device: torch.device) -> torch.dtype:
    if config.precision != "auto":
        return torch.bfloat16 if config.precision == "bf16" else torch.float32
    if device.type == "cuda":
        native = torch.cuda.is_bf16_supported(including_emulation=False)
    else:  # emulated bf16 is slower than fp32
        native = torch.cpu._is_avx512_bf16_supported()
    return torch.bfloat16 if native else torch.float32


def missing_compiler(device: torch.device) -> str | None:
    """What torch.compile needs on this device and does not find."""
    if not Path(sysconfig.get_path("include"), "Python.h").exists():
        return "Python's C headers"
    if device.type == "cuda":
        if not find_spec("triton"):
            return "Triton"
        return None if shutil.which(os.environ.get("CC", "gcc")) else "a C compiler"
    default = {"Darwin": "clang++", "Windows": "cl"}.get(platform.system(), "g++")
    return None if shutil.which(os.environ.get("CXX", default)) else "a C++ compiler"


def choose_compile(config: TrainConfig, device: torch.device, say: Callable[[str], None]) -> bool:
    if config.compile is False or config.plain:
        return False
    missing = missing_compiler(device)
    if missing and config.compile is True:
        raise UsageError(f"train.compile=true needs {missing}, which was not found; train.compile=false would work")
    if missing:
        say(f"running uncompiled, which is slower: torch.compile needs {missing}")
        return False
    if device.type == "cpu":  # or the compiler remarks that it found a CUDA toolkit and no GPU
        logging.getLogger("torch.utils.cpp_extension").addFilter(lambda line: "No CUDA runtime" not in line.msg)
    torch._dynamo.config.suppress_errors = config.compile == "auto"  # a compiler that fails only costs speed
    torch._dynamo.config.recompile_limit = 256  # one for each kind of block and batch shape of a schedule
    return True


def compiler_failed() -> bool:
    """Whether some function was left uncompiled, as `train.compile=auto` allows."""
    frames = torch._dynamo.utils.counters["frames"]
    return frames["ok"] < frames["total"]


def choose_blocks(config: TrainConfig, device: torch.device) -> bool:
    """Whether to compile one block for all the layers."""
    return device.type == "cuda" if config.compile_blocks == "auto" else config.compile_blocks


def choose_graphs(config: TrainConfig, device: torch.device) -> bool:
    return config.graphs and not config.plain and device.type == "cuda"


def seed_dropout(device: torch.device, *key: int) -> None:
    """Let `key` alone decide the device's next random numbers, in a CUDA graph too. This is quick, and never waits."""
    seed = torch.cuda.manual_seed if device.type == "cuda" else torch.default_generator.manual_seed
    seed(int(np.random.SeedSequence(key).generate_state(1)[0]))


def send(array: np.ndarray, device: torch.device) -> torch.Tensor:
    """Copy to the device without waiting for it, so that the host reads the next batch while this one trains."""
    tensor = torch.from_numpy(array)
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor.to(device)


def describe(device: torch.device) -> dict[str, Any]:
    """The hardware, as far as it decides whether two times can be compared."""
    if device.type == "cuda":
        return {"device": torch.cuda.get_device_name(device)}
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
    names = [line.partition(":")[2].strip() for line in lines if line.startswith("model name")]
    name = names[0] if names else platform.processor() or platform.machine()
    return {"device": f"{name} ({torch.backends.cpu.get_cpu_capability()})", "threads": torch.get_num_threads()}


def versions() -> dict[str, str | None]:
    return {"python": platform.python_version(), "torch": str(torch.__version__), "cuda": torch.version.cuda}
