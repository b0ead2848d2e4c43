"""OpenAI's HTTP endpoints: file transcription, optionally as server-sent events, and the list of models."""

import asyncio
import json
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, aclosing, suppress
from typing import Any, NamedTuple, Self

from fastapi import APIRouter, Request, Response
from fastapi.responses import JSONResponse, PlainTextResponse
from fastapi.sse import EventSourceResponse, format_sse_event
from starlette.datastructures import FormData, UploadFile
from starlette.types import Message, Receive, Scope, Send

from dondo.errors import DondoError
from dondo.inference.subtitles import format_srt, format_vtt
from dondo.inference.transcript import Transcript
from dondo.serving.auth import describe_error
from dondo.serving.limits import HttpError, get_status_code
from dondo.serving.messages import TranscribeRequest, UploadProgress
from dondo.serving.models import ServedModel, find_models, select_model
from dondo.serving.openai_schema import (
    build_verbose_json,
    describe_languages,
    describe_log_probs,
    describe_usage,
    describe_words,
    format_delta,
)
from dondo.serving.uploads import await_unless_disconnected, read_form, transcribe_upload
from dondo.text.languages import UNDETERMINED, get_language_name

TEXT_FORMATS = {"text": lambda transcript: f"{transcript.text}\n", "srt": format_srt, "vtt": format_vtt}
RESPONSE_FORMATS = ("json", "verbose_json", *TEXT_FORMATS)

router = APIRouter(prefix="/v1")


@router.get("/models")
async def list_models(request: Request) -> dict[str, Any]:
    return {"object": "list", "data": [_describe_model(model, request) for model in request.app.state.models]}


@router.get("/models/{name:path}")  # A Hub id contains a slash.
async def retrieve_model(request: Request, name: str) -> dict[str, Any]:
    """Describe a served model. If a wildcard name matches several, only OpenAI's own fields are returned."""
    models = find_models(request.app.state.models, name)
    description = _describe_model(models[0], request) | {"id": name}
    if len(models) > 1:
        return {key: description[key] for key in ("id", "object", "created", "owned_by")}
    return description


def _describe_model(model: ServedModel, request: Request) -> dict[str, Any]:
    info = model.metadata.info
    return {
        "id": model.name,
        "object": "model",
        "created": request.app.state.start_time,
        "owned_by": "dondo",
        "ready": model.is_ready,
        "languages": [
            {"code": code, "name": get_language_name(code)} for code in sorted(info.languages.keys() - {UNDETERMINED})
        ],
        "detects_language": bool(info.language_id_classes),
        "chunk_ms": model.metadata.chunk_ms,
        "max_streams": model.capacity,
        "max_upload_mb": request.app.state.limits.max_upload_mb,
    }


class _TranscriptionForm(NamedTuple):
    file: UploadFile
    model: str | None
    languages: list[str]
    keywords: list[str]
    response_format: str
    granularities: set[str]
    include_log_probs: bool
    is_streaming: bool

    @classmethod
    def from_form(cls, form: FormData) -> Self:
        def get_values(name: str) -> list[str]:
            values = (*form.getlist(name), *form.getlist(f"{name}[]"))
            return [value for value in values if isinstance(value, str) and value]

        def get_value(name: str) -> str | None:
            return next(iter(get_values(name)), None)

        if not isinstance(file := form.get("file"), UploadFile):
            raise DondoError("The form has no `file`. Send the recording in that field.")
        if (response_format := get_value("response_format") or "json") not in RESPONSE_FORMATS:
            raise DondoError(
                f"The requested response_format is not supported. Use one of: {', '.join(RESPONSE_FORMATS)}."
            )
        if not (granularities := set(get_values("timestamp_granularities")) or {"segment"}) <= {"word", "segment"}:
            raise DondoError("timestamp_granularities can contain only word and segment.")
        if (stream := (get_value("stream") or "false").lower()) not in ("true", "false"):
            raise DondoError("stream must be true or false.")
        if stream == "true" and response_format in ("srt", "vtt"):
            raise DondoError(f"response_format={response_format} cannot be streamed. Use json, or stream=false.")
        return cls(
            file,
            get_value("model"),
            get_values("languages") or get_values("language"),
            get_values("keywords"),
            response_format,
            granularities,
            include_log_probs="logprobs" in get_values("include"),
            is_streaming=stream == "true",
        )


class _EventStreamResponse(EventSourceResponse):
    """Holds `resources` until the last event is sent, the client disconnects, or a send exceeds `timeout_s`."""

    def __init__(self, events: AsyncIterator[dict[str, Any]], resources: AsyncExitStack, timeout_s: float) -> None:
        content = (format_sse_event(data_str=json.dumps(event)) async for event in events)
        super().__init__(content, headers={"X-Accel-Buffering": "no"})  # Otherwise nginx buffers the events.
        self.resources, self.timeout_s = resources, timeout_s

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_timeout(message: Message) -> None:
            async with asyncio.timeout(self.timeout_s):
                await send(message)

        async with self.resources:
            with suppress(TimeoutError):
                await super().__call__(scope, receive, send_with_timeout)


@router.post("/audio/transcriptions")
async def create_transcription(request: Request) -> Response:
    app_state, limits = request.app.state, request.app.state.limits
    if app_state.upload_slots.locked():
        raise HttpError(f"The server is busy with {limits.max_uploads} uploads. Try again later.", 503)
    async with AsyncExitStack() as resources:
        await resources.enter_async_context(app_state.upload_slots)
        form_data = await read_form(request, limits)
        resources.push_async_callback(form_data.close)
        form = _TranscriptionForm.from_form(form_data)
        model, code = select_model(app_state.models, form.model, form.languages)
        worker_request = TranscribeRequest(code, form.keywords, limits.max_duration_s, form.is_streaming)
        results = await resources.enter_async_context(aclosing(transcribe_upload(model, form.file, worker_request)))
        # Awaited before the response starts, so that an invalid file or keyword gets an HTTP error status.
        first_result = await await_unless_disconnected(request, anext(results))
        if form.is_streaming:
            events = _generate_events(first_result, results, form)
            return _EventStreamResponse(events, resources.pop_all(), limits.idle_timeout_s)
    assert isinstance(first_result, Transcript)
    return _build_response(first_result, form)


def _build_response(transcript: Transcript, form: _TranscriptionForm) -> Response:
    if form.response_format in TEXT_FORMATS:
        return PlainTextResponse(TEXT_FORMATS[form.response_format](transcript))
    if form.response_format == "verbose_json":
        return JSONResponse(build_verbose_json(transcript, form.granularities))
    return JSONResponse(_describe_transcript(transcript, form) | {"usage": describe_usage(transcript.duration_s or 0)})


def _describe_transcript(transcript: Transcript, form: _TranscriptionForm) -> dict[str, Any]:
    log_probs = {"logprobs": describe_log_probs(transcript.words)} if form.include_log_probs else {}
    return {"text": transcript.text, "languages": describe_languages(transcript.language)} | log_probs


async def _generate_events(
    result: UploadProgress | Transcript, results: AsyncIterator[UploadProgress | Transcript], form: _TranscriptionForm
) -> AsyncIterator[dict[str, Any]]:
    """Yield a delta event for `result` and for each of `results`, and then the done event or an error."""
    word_count, processed_s, duration_s = 0, 0.0, 0.0

    def build_delta_event(progress: UploadProgress) -> dict[str, Any]:
        nonlocal word_count, processed_s, duration_s
        delta = format_delta(progress.words, is_first=not word_count)
        word_count += len(progress.words)
        processed_s, duration_s = max(processed_s, progress.processed_s), progress.duration_s or duration_s
        return {
            "type": "transcript.text.delta",
            "delta": delta,
            "words": describe_words(progress.words),
            "processed_s": round(processed_s, 3),
            "duration_s": round(max(duration_s, processed_s), 3) if duration_s else None,
        } | ({"logprobs": describe_log_probs(progress.words)} if form.include_log_probs else {})

    try:
        while isinstance(result, UploadProgress):
            yield build_delta_event(result)
            result = await anext(results)
    except DondoError as error:
        yield {"error": describe_error(str(error), get_status_code(error))}
        return
    total_s = result.duration_s or 0.0
    yield build_delta_event(UploadProgress(total_s, total_s, result.words[word_count:]))
    yield {
        "type": "transcript.text.done",
        **_describe_transcript(result, form),
        "words": describe_words(result.words),
        "duration_s": round(total_s, 3),
    }
