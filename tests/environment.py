"""Environment variables that libraries read when they are imported. `conftest` imports this module first."""

import os
import tempfile

import torch

# The tests must not reach the network, or depend on the caller's Hub settings.
for name in [name for name in os.environ if name.startswith(("HF_", "HUGGINGFACE_", "HUGGING_FACE_"))]:
    del os.environ[name]
os.environ["HF_HUB_OFFLINE"] = "1"
_cache_directory = tempfile.TemporaryDirectory()
os.environ["XDG_CACHE_HOME"] = _cache_directory.name

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"
