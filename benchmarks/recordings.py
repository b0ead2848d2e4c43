"""Writing test recordings, and calling the command line."""

import json
import subprocess
import sys
from pathlib import Path
from typing import Any

import av
import numpy as np

from dondo.audio.decoding import SAMPLE_RATE

CODECS = {
    ".wav": "pcm_s16le",
    ".flac": "flac",
    ".mp3": "libmp3lame",
    ".opus": "libopus",
    ".webm": "libopus",
    ".m4a": "aac",
}


def write_audio(path: Path, samples: np.ndarray, rate: int = SAMPLE_RATE) -> Path:
    """Encode 16 kHz samples, [samples] or [channels, samples], at `rate` in the format that the suffix names."""
    planes = np.ascontiguousarray(np.atleast_2d(samples), np.float32)
    layout = {1: "mono", 2: "stereo", 6: "5.1"}[len(planes)]
    with av.open(path, "w") as container:
        stream: Any = container.add_stream(CODECS[path.suffix], rate=rate, layout=layout, bit_rate=32_000 * len(planes))
        frame = av.AudioFrame.from_ndarray(planes, format="fltp", layout=layout)
        frame.sample_rate, frame.pts = SAMPLE_RATE, 0
        container.mux([*stream.encode(frame), *stream.encode(None)])
    return path


def run_dondo_json(*arguments: object) -> Any:
    command = [sys.executable, "-m", "dondo", *map(str, arguments), "--json"]
    return json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)
