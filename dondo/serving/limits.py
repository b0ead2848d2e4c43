"""Request limits, and the error that carries an HTTP status."""

from dataclasses import dataclass

from dondo.errors import DondoError

MAX_MESSAGE_BYTES = 2**20
MIN_UPLOAD_BYTES_PER_S = 2000  # Below GPRS throughput.
MIN_STREAM_SPEED = 0.1  # Seconds of audio per wall-clock second.
MIN_SAMPLE_RATE_HZ, MAX_SAMPLE_RATE_HZ = 4000, 192_000


@dataclass(frozen=True)
class Limits:
    """The limits that `dondo serve` takes as flags."""

    max_upload_mb: float = 100
    max_duration_s: float = 2 * 3600  # Decoded duration of one upload.
    max_uploads: int = 4  # Concurrent uploads, over all models.
    max_streams: int | None = None  # Per model. None uses the measured capacity.
    idle_timeout_s: float = 30
    max_silence_s: float = 3600  # How long a websocket stays open without audio.


class HttpError(DondoError):
    """An error with an HTTP status code. Any other `DondoError` is answered with 400."""

    def __init__(self, message: str, status_code: int) -> None:
        super().__init__(message, status_code)  # Both are in `args`, so that the error can be unpickled.
        self.status_code = status_code

    def __str__(self) -> str:
        return str(self.args[0])


def get_status_code(error: DondoError) -> int:
    return error.status_code if isinstance(error, HttpError) else 400
