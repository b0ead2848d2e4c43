"""The fingerprint file, which records the audio that a model was trained and validated on."""

import zipfile
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from dondo.errors import DondoError
from dondo.files import atomic_write, require_known_format

FINGERPRINTS_FILE = "fingerprints.npz"
FINGERPRINTS_FORMAT = 1
FINGERPRINT_BYTES = 32

# What a model has used a recording for. A higher value takes precedence.
ROLE_UNSEEN = 0
ROLE_DEV = 1
ROLE_HELD_OUT = 2  # Dev audio that the run split off from its training data.
ROLE_TRAIN = 3
ROLE_TEST = 4  # Not used by the model, and outside that order. It is stored so that it is never pseudo-labelled.
EVALUATION_ROLES = (ROLE_DEV, ROLE_HELD_OUT, ROLE_TEST)

ROW_DTYPE = np.dtype(
    [
        ("role", "u1"),
        ("signature", "u1", FINGERPRINT_BYTES),  # The spectral fingerprint.
        ("spread_s", "f4"),  # Standard deviation of the energy over time; 0 if there is no fingerprint.
        ("file_id", "u8"),  # For a segment, a hash of its file; otherwise 0.
        ("start_s", "f8"),
        ("end_s", "f8"),
    ]
)


def read_fingerprints(path: Path) -> NDArray[np.void]:
    """Return the `ROW_DTYPE` records in `path`.

    Raises:
        DondoError: If the file is damaged or has a newer format.
    """
    try:
        with np.load(path) as content:
            require_known_format({"format": int(content["format"])}, FINGERPRINTS_FORMAT, path)
            return content["rows"]
    except (ValueError, KeyError, EOFError, zipfile.BadZipFile) as error:
        raise DondoError(f"{path} is damaged ({error}). Restore it from a good copy.") from None


def write_fingerprints(path: Path, rows: NDArray[np.void]) -> None:
    """Write `ROW_DTYPE` records atomically."""
    with atomic_write(path) as temporary, temporary.open("wb") as file:
        np.savez(file, format=FINGERPRINTS_FORMAT, rows=rows)
