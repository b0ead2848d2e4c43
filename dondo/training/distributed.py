"""Distributed training: the process group, collectives, preemption and FSDP. It also works in a single process."""

import ctypes
import gc
import logging
import os
import platform
import signal
import socket
import threading
import warnings
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from datetime import timedelta
from functools import cache
from ipaddress import IPv4Address, IPv4Interface
from typing import TYPE_CHECKING, Any

import psutil
import torch
from accelerate import PartialState
from accelerate.utils import patch_environment
from torch import distributed

from dondo.errors import DondoError
from dondo.model.wav2vec2_bert import Wav2Vec2BertForCTC
from dondo.resources import get_cpu_count

if TYPE_CHECKING:  # The trainer imports this module, and the benchmarks run it without pydantic.
    from dondo.training.recipe.schema import Recipe

MAX_DATALOADER_WORKERS = 12
VIRTUAL_INTERFACE_PREFIXES = ("docker", "br-", "virbr")
PROCESS_GROUP_TIMEOUT = timedelta(hours=6)  # One process may be downloading a corpus while the others wait.


def init_distributed() -> PartialState:
    """Join the process group that `accelerate launch` configured, if any. Later calls return the same state."""
    with _use_gloo_interface():
        state = PartialState(cpu=not torch.cuda.is_available(), timeout=PROCESS_GROUP_TIMEOUT)
    if not state.is_main_process:
        logging.getLogger("dondo").setLevel(logging.ERROR)
    return state


def _use_gloo_interface() -> AbstractContextManager[Any]:
    """Set `GLOO_SOCKET_IFNAME` within the block, unless the user has. Gloo reads it when a group is created."""
    interface = None if "GLOO_SOCKET_IFNAME" in os.environ else find_gloo_interface()
    return patch_environment(GLOO_SOCKET_IFNAME=interface) if interface else nullcontext()


def find_gloo_interface() -> str | None:
    """Return the network interface for Gloo in a multi-node job, or None if its default works.

    Gloo advertises the address of the hostname, which other nodes cannot reach if it resolves to loopback.
    """
    master = os.environ.get("MASTER_ADDR", "localhost")
    is_multi_node = int(os.environ.get("WORLD_SIZE", 1)) > get_local_process_count()
    if not is_multi_node or master == "localhost" or master.startswith("127."):
        return None
    if not _resolve_host(socket.gethostname()).is_loopback:
        return None
    status, master_address = psutil.net_if_stats(), _resolve_host(master)
    interfaces = {
        name: IPv4Interface(f"{entry.address}/{entry.netmask or 32}")
        for name, entries in psutil.net_if_addrs().items()
        for entry in entries
        if entry.family == socket.AF_INET and name in status and status[name].isup
    }

    def rank_interface(name: str) -> tuple[bool, bool]:
        return master_address not in interfaces[name].network, name.startswith(VIRTUAL_INTERFACE_PREFIXES)

    return min(
        (name for name, address in interfaces.items() if not address.is_loopback), key=rank_interface, default=None
    )


def _resolve_host(host: str) -> IPv4Address:
    """Return loopback for an unknown host, which is what Gloo falls back to."""
    try:
        return IPv4Address(socket.gethostbyname(host))
    except OSError:
        return IPv4Address("127.0.0.1")


def get_local_process_count() -> int:
    return int(os.environ.get("LOCAL_WORLD_SIZE", 1))


def get_cores_per_process() -> int:
    """Return the node's usable CPU cores divided by its number of training processes."""
    return max(1, get_cpu_count() // get_local_process_count())


def get_dataloader_worker_count(device: torch.device) -> int:
    """Return the default number of DataLoader workers. On a CPU they would compete with the model."""
    return 0 if device.type == "cpu" else max(1, min(MAX_DATALOADER_WORKERS, get_cores_per_process() - 1))


def all_reduce_any(flag: bool) -> bool:
    """Return whether `flag` is true in any process. It uses a CPU process group, which avoids a device sync."""
    if not distributed.is_initialized():
        return flag
    distributed.all_reduce(flags := torch.tensor(int(flag)), group=_get_cpu_process_group())
    return bool(flags.numpy())


@cache
def _get_cpu_process_group() -> Any:
    with _use_gloo_interface():
        return distributed.new_group(backend="gloo", timeout=PROCESS_GROUP_TIMEOUT)


@contextmanager
def pause_gc() -> Iterator[None]:
    """Disable garbage collection within the block, then restore its previous state.

    The collector would repeatedly traverse a corpus's millions of new rows, or free tensors during graph capture.
    """
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def disable_malloc_trim() -> None:
    """Stop glibc from returning freed memory to the system. It lasts for the process, and cannot be undone.

    By default each large tensor is unmapped and page-faulted in again, which slows a CPU step by over 10%.
    """
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_max = -1, -4  # From malloc.h.
        libc = ctypes.CDLL(None)
        libc.mallopt(trim_threshold, 2**31 - 1)
        libc.mallopt(mmap_max, 0)


class StopRequest:
    """Records SIGTERM, so that training can save a checkpoint before it exits."""

    def __init__(self) -> None:
        self._is_signalled = False

    @contextmanager
    def handle_sigterm(self) -> Iterator[None]:
        """Record SIGTERM within the block, then restore the previous handler. Outside it there is no unsaved work.

        Does nothing outside the main thread, or if the handler was installed from C and so cannot be restored.
        """
        if threading.current_thread() is not threading.main_thread() or signal.getsignal(signal.SIGTERM) is None:
            yield
            return
        previous_handler = signal.signal(signal.SIGTERM, self._record_signal)
        try:
            yield
        finally:
            signal.signal(signal.SIGTERM, previous_handler)

    def is_requested(self) -> bool:
        """Whether any process has received SIGTERM. All processes must call this."""
        return all_reduce_any(self._is_signalled)

    def _record_signal(self, *_: object) -> None:
        self._is_signalled = True


def ignore_sigterm_in_worker(_: int) -> None:
    """A DataLoader `worker_init_fn`: exit only on the parent's SIGTERM, since the last step still needs its batch."""
    if not hasattr(signal, "sigwaitinfo"):
        return
    signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})
    signal.signal(signal.SIGTERM, lambda *_: None)  # For threads that a library has already started.

    def exit_on_parent_sigterm() -> None:
        while signal.sigwaitinfo({signal.SIGTERM}).si_pid != os.getppid():
            pass
        os._exit(0)

    threading.Thread(target=exit_on_parent_sigterm, daemon=True).start()


_REQUIRED_FSDP_ENVIRONMENT = {
    "FSDP_VERSION": "2",
    "FSDP_STATE_DICT_TYPE": "FULL_STATE_DICT",
    "FSDP_CPU_RAM_EFFICIENT_LOADING": "false",
}


def is_sharded() -> bool:
    return os.environ.get("ACCELERATE_USE_FSDP", "").lower() == "true"


@contextmanager
def ignore_fsdp_view_warning() -> Iterator[None]:
    """FSDP warns when a module returns a view, which is safe here because no output is modified in place."""
    if not is_sharded():
        yield
        return
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "FSDP2-wrapped module .* returned a view")
        yield


def validate_fsdp_settings(recipe: "Recipe") -> None:
    """Raise `DondoError` if FSDP is enabled with settings or recipe keys that it does not support."""
    if not is_sharded():
        return
    for name, value in _REQUIRED_FSDP_ENVIRONMENT.items():
        if os.environ.get(name, "").lower() != value.lower():
            raise DondoError(f"FSDP needs {name.lower()}: {value}. Start from `dondo recipes accelerate/fsdp`.")
    # LayerDrop skips different layers in each process. LoRA and the semantic head are outside the state dict.
    unsupported = {"model.layerdrop": recipe.model.layerdrop, "lora.rank": recipe.lora.rank}
    for key, setting in (unsupported | {"semantic.weight": recipe.semantic.weight}).items():
        if setting:
            raise DondoError(f"{key} does not work with FSDP. Set it to 0, or use `dondo recipes accelerate/ddp`.")


def gather_full_model(model: Wav2Vec2BertForCTC) -> Wav2Vec2BertForCTC:
    """Return an unsharded model, which runs without a collective in every layer. All processes must call this."""
    if not is_sharded():
        return model
    device = PartialState().device
    weights = {
        name: (weight.full_tensor() if hasattr(weight, "full_tensor") else weight).to(device)
        for name, weight in model.state_dict().items()
    }
    with torch.device("meta"):
        full_model = Wav2Vec2BertForCTC(model.config)
    full_model.load_state_dict(weights, assign=True)
    full_model.set_kernels(model.kernels)
    return full_model
