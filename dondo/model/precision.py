"""Device and mixed-precision selection, and the autocast and RNG contexts of a device."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Literal

import torch

from dondo.errors import DondoError

Precision = Literal["auto", "fp32", "bf16", "fp16"]
DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def choose_device(name: str | None = None) -> torch.device:
    """Return the device `name`, by default a GPU if there is one. Raises `DondoError` if it is unavailable."""
    try:
        device = torch.device(name or ("cuda" if torch.cuda.is_available() else "cpu"))
        torch.empty(0, device=device)
    except (RuntimeError, AssertionError):
        raise DondoError(f"Device '{name}' is not available. Use cpu, or cuda on a machine with a GPU.") from None
    return device


def choose_dtype(precision: str | None, device: torch.device) -> torch.dtype:
    """Return the autocast dtype. `auto` is bf16 with native hardware support, else fp16 on a GPU and fp32 on a CPU.

    None, the default for inference, is `auto` on a GPU and fp32 on a CPU, where it reproduces Transformers exactly.

    Raises:
        DondoError: `precision` is unknown, or is fp16 without a GPU.
    """
    is_gpu = device.type == "cuda"
    precision = precision or ("auto" if is_gpu else "fp32")
    if precision == "auto":
        if is_gpu:
            # `is_bf16_supported` also returns True on a T4, which only emulates it.
            return torch.bfloat16 if torch.cuda.get_device_capability(device) >= (8, 0) else torch.float16
        return torch.bfloat16 if torch.cpu.get_capabilities().get("avx512_bf16") else torch.float32
    if precision not in DTYPES:
        raise DondoError(f"Unknown precision '{precision}'. Use auto, fp32, bf16 or fp16.")
    if precision == "fp16" and not is_gpu:
        raise DondoError("Precision fp16 requires a GPU. Use auto, fp32 or bf16.")
    return DTYPES[precision]


def autocast(device: torch.device, dtype: torch.dtype, *, cache_enabled: bool | None = None) -> torch.autocast:
    """Mixed precision in `dtype`, or disabled autocast for fp32."""
    is_mixed = dtype != torch.float32
    return torch.autocast(device.type, dtype if is_mixed else None, enabled=is_mixed, cache_enabled=cache_enabled)


def uncached_autocast(device: torch.device) -> torch.autocast:
    """Keep the current autocast state of `device`, but disable the cache of cast weights.

    CUDA graph capture requires this: a cached cast is made outside the graph, and is stale after the next update.
    """
    return torch.autocast(device.type, enabled=torch.is_autocast_enabled(device.type), cache_enabled=False)


@contextmanager
def fork_seeded_rng(device: torch.device, seed: int) -> Iterator[None]:
    """Seed the generators of the CPU and of `device` within the block, and restore them afterwards.

    `torch.manual_seed` would also seed every other GPU, whose state `fork_rng` does not restore.
    """
    is_gpu = device.type == "cuda"
    with torch.random.fork_rng([device] if is_gpu else []):
        torch.default_generator.manual_seed(seed)
        if is_gpu:
            with torch.cuda.device(device):
                torch.cuda.manual_seed(seed)
        yield
