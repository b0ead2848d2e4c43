"""The ONNX export format: file names, graph input and output names, and the metadata stored in the graph."""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Self

from dondo.errors import DondoError
from dondo.files import require_known_format

EXPORT_FORMAT = 1
ONNX_FILE = "model.onnx"
EXPORT_DIRECTORY = "onnx"  # The subdirectory of a published model that holds its export.
METADATA_KEY = "dondo"

# The graph also has an input for each cached tensor, and an output of the same name after NEW_STATE_PREFIX.
INPUT_NAMES = ("features", "past_lengths", "tentative")
SLOT_INPUT_NAMES = ("slots", "past_positions")  # Optional, and absent from the graphs of earlier releases.
OUTPUT_NAME = "frames"
NEW_STATE_PREFIX = "new."


@dataclass(frozen=True)
class ExportMetadata:
    """The record in the ONNX model's metadata properties. The field names are stored keys.

    Attributes:
        precision: "int8" or "fp32".
        strides: For each cached layer, the number of feature frames in one of its frames.
        frame_s: The duration of one output frame.
    """

    precision: str
    strides: list[int]
    frame_s: float

    @classmethod
    def from_properties(cls, properties: Mapping[str, str], path: Path) -> Self:
        """Parse the metadata properties of the ONNX file at `path`.

        Raises:
            DondoError: If dondo did not write the file, or its format is newer than this version reads.
        """
        if not (entry := properties.get(METADATA_KEY)):
            raise DondoError(f"{path} was not made by dondo. Run `dondo export` on the checkpoint.")
        require_known_format(record := json.loads(entry), EXPORT_FORMAT, path)
        return cls(record["precision"], record["strides"], record["frame_s"])

    def to_properties(self) -> dict[str, str]:
        return {METADATA_KEY: json.dumps({"format": EXPORT_FORMAT, **asdict(self)})}


def is_export(directory: Path) -> bool:
    """Whether `directory` has an ONNX graph and no PyTorch weights."""
    weight_files = (*directory.glob("*.safetensors"), *directory.glob("pytorch_model*.bin"))
    return (directory / ONNX_FILE).is_file() and not weight_files


def require_weights(directory: Path) -> Path:
    """Return `directory`, or raise DondoError if it is an ONNX export."""
    if is_export(directory):
        raise DondoError(f"{directory} is an ONNX export, which can only be run. Pass the checkpoint it was made from.")
    return directory
