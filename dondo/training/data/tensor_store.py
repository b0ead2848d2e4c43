"""A directory of tensors by key, for outputs that are computed once and read in every epoch."""

import hashlib
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from accelerate import PartialState
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor

from dondo.audio.fbank import Features
from dondo.files import atomic_write
from dondo.inference.batching import create_length_sorted_batches
from dondo.progress import create_progress_bar


def hash_features(clip: Features) -> str:
    """Return the key of a model's output for `clip`."""
    return hashlib.sha256(clip.tobytes()).hexdigest()[:24]


class TensorStore:
    """Each `save` writes one file atomically, so an interrupted job keeps its progress, and processes can share it."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self.byte_count = 0
        self._files: dict[str, Path] = {}
        self._scan_files()

    def __contains__(self, key: str) -> bool:
        return key in self._files

    def load(self, key: str) -> Tensor:
        with safe_open(self._files[key], "pt") as file:
            return file.get_tensor(key)

    def save(self, tensors: Mapping[str, Tensor]) -> None:
        path = self.directory / f"{hashlib.sha256(' '.join(tensors).encode()).hexdigest()[:24]}.safetensors"
        with atomic_write(path) as temporary_path:
            save_file({key: tensor.clone() for key, tensor in tensors.items()}, temporary_path)
        self._add_file(path)

    def fill(
        self,
        frame_counts: Mapping[str, int],
        compute: Callable[[Sequence[str]], Mapping[str, Tensor]],
        batch_frames: int,
        state: PartialState,
        description: str,
    ) -> None:
        """Compute the missing tensors, split between the processes. All processes must call this.

        Args:
            frame_counts: The length of each required key's input.
            compute: Returns the tensors of a batch of keys.
            batch_frames: The maximum total length of a batch.
            state: The processes, which share a file system.
            description: The label of the progress bar.
        """
        state.wait_for_everyone()
        self._scan_files()
        state.wait_for_everyone()  # Every process must scan the same files before any writes.
        missing = [key for key in frame_counts if key not in self]
        batches = list(create_length_sorted_batches([frame_counts[key] for key in missing], batch_frames))
        local_batches = batches[state.process_index :: state.num_processes]
        with create_progress_bar(description, len(local_batches), "batch", enabled=state.is_main_process) as bar:
            for batch in local_batches:
                self.save(compute([missing[index] for index in batch]))
                bar.update()
        state.wait_for_everyone()
        self._scan_files()

    def _scan_files(self) -> None:
        for path in sorted(set(self.directory.glob("*.safetensors")) - set(self._files.values())):
            self._add_file(path)

    def _add_file(self, path: Path) -> None:
        with safe_open(path, "pt") as file:
            self._files |= dict.fromkeys(file.keys(), path)
        self.byte_count += path.stat().st_size
