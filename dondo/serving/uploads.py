"""Receiving an uploaded recording, and passing it to a model's worker."""

import asyncio
from collections.abc import AsyncGenerator, Awaitable
from typing import TypeVar

from fastapi import Request
from starlette.datastructures import FormData, UploadFile
from starlette.formparsers import MultiPartException, MultiPartParser
from starlette.requests import ClientDisconnect

from dondo.errors import DondoError
from dondo.inference.transcript import Transcript
from dondo.serving.connections import ThroughputDeadline
from dondo.serving.limits import MIN_UPLOAD_BYTES_PER_S, HttpError, Limits
from dondo.serving.messages import TranscribeRequest, UploadPart, UploadProgress
from dondo.serving.models import ServedModel

MAX_FORM_BYTES = 2**16  # For all form fields except the file.
UPLOAD_PART_BYTES = 2**17  # Uploads are sent in parts, so that stream chunks can interleave on the worker's pipe.

Result = TypeVar("Result")


async def read_form(request: Request, limits: Limits) -> FormData:
    """Parse a multipart body in memory, within the size and throughput limits."""
    max_bytes = round(limits.max_upload_mb * 1e6) + MAX_FORM_BYTES
    size_error = f"The upload is over the limit of {limits.max_upload_mb:g} MB. Compress or split the file."
    if int(request.headers.get("content-length", 0)) > max_bytes:
        raise HttpError(size_error, 413)
    if not request.headers.get("content-type", "").lower().startswith("multipart/form-data"):
        raise DondoError("The request must be multipart/form-data, with the recording in `file`.")

    async def read_body() -> AsyncGenerator[bytes, None]:
        parts, received_bytes, deadline = (
            request.stream(),
            0,
            ThroughputDeadline(limits.idle_timeout_s, MIN_UPLOAD_BYTES_PER_S),
        )
        while True:
            async with deadline.create_timeout():
                if (part := await anext(parts, None)) is None:
                    return
            deadline.extend(len(part))
            if (received_bytes := received_bytes + len(part)) > max_bytes:
                raise HttpError(size_error, 413)
            yield part

    parser = MultiPartParser(request.headers, read_body(), max_files=1, max_fields=1100, max_part_size=MAX_FORM_BYTES)
    parser.spool_max_size = max_bytes  # Otherwise Starlette spools the audio to a temporary file.
    try:
        return await parser.parse()
    except (MultiPartException, ValueError) as error:
        raise DondoError(f"The form is malformed: {getattr(error, 'message', error)}") from None
    except TimeoutError:
        raise HttpError(
            f"The upload timed out: no data was received for {limits.idle_timeout_s:g} s, "
            f"or throughput was below {MIN_UPLOAD_BYTES_PER_S} bytes per second.",
            408,
        ) from None


async def transcribe_upload(
    model: ServedModel, file: UploadFile, worker_request: TranscribeRequest
) -> AsyncGenerator[UploadProgress | Transcript, None]:
    """Yield the worker's progress, if `worker_request.is_incremental`, and then the transcript.

    Closing the generator cancels the transcription.
    """
    connection = model.get_connection()
    with connection.open_client() as client_id:
        while part := await file.read(UPLOAD_PART_BYTES):
            await connection.send_message(client_id, UploadPart(part))
        await file.close()
        await connection.send_message(client_id, worker_request)
        while isinstance(response := await connection.receive_response(client_id), UploadProgress):
            yield response
    model.metrics.audio_seconds.labels(model.name, "upload").inc(response.duration_s or 0)
    yield response


async def await_unless_disconnected(request: Request, awaitable: Awaitable[Result]) -> Result:
    """Await `awaitable`. If the client disconnects first, cancel it and raise `ClientDisconnect`."""
    task, disconnect = asyncio.ensure_future(awaitable), asyncio.ensure_future(request.receive())
    try:
        await asyncio.wait([task, disconnect], return_when=asyncio.FIRST_COMPLETED)
        if not task.done():
            raise ClientDisconnect
        return task.result()
    finally:
        task.cancel()
        disconnect.cancel()
        await asyncio.wait([task, disconnect])  # A generator cannot be closed while a task is running it.
