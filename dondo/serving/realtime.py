"""OpenAI's Realtime websocket protocol, for transcription sessions."""

import base64
import secrets
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from fastapi import APIRouter, WebSocket
from pydantic import BaseModel, ValidationError

from dondo.decoding.greedy import Word
from dondo.errors import DondoError
from dondo.inference.stream import DEFAULT_ENDPOINT_S
from dondo.serving.auth import describe_error
from dondo.serving.limits import get_status_code
from dondo.serving.messages import OpenStreamRequest
from dondo.serving.models import is_wildcard_name, select_model
from dondo.serving.openai_schema import describe_languages, describe_log_probs, describe_usage, format_delta
from dondo.serving.realtime_config import SessionConfig, TurnDetection
from dondo.serving.sessions import InvalidMessageError, WebsocketSession
from dondo.serving.streams import StreamSettings

TRANSCRIPTION_EVENT = "conversation.item.input_audio_transcription"

router = APIRouter(prefix="/v1")


class _ClientEvent(BaseModel):
    type: str = ""
    event_id: str | None = None
    audio: Any = None
    session: Any = None


class _EventError(DondoError):
    """An error with the `code` and `param` that OpenAI's clients can match on."""

    def __init__(self, message: str, code: str, param: str | None = None) -> None:
        super().__init__(message)
        self.code, self.param = code, param


def _generate_id(prefix: str) -> str:
    return f"{prefix}_{secrets.token_hex(10)}"


@dataclass
class _Turn:
    """The audio since the last commit, which becomes one conversation item."""

    start_s: float
    item_id: str = field(default_factory=lambda: _generate_id("item"))
    words: list[Word] = field(default_factory=list)  # Already sent in deltas.
    language: str | None = None
    is_speech_started: bool = False


class _RealtimeSession(WebsocketSession):
    subprotocol = "realtime"

    def __init__(self, websocket: WebSocket, model_name: str | None, language: str | None) -> None:
        super().__init__(websocket)
        self.session_id, self.url_model_name = _generate_id("sess"), model_name
        transcription = {"model": model_name, "language": language}
        self.config = SessionConfig().apply_update({"audio": {"input": {"transcription": transcription}}})
        self.is_config_applied = False
        self.turn, self.received_s = _Turn(0.0), 0.0
        self.previous_item_id: str | None = None
        self.sent_word_count = 0  # Of the stream's utterance in progress.

    @property
    def turn_detection(self) -> TurnDetection | None:
        return self.config.audio.input.turn_detection

    async def handle_connect(self) -> None:
        await self._send_session("session.created")

    async def handle_message(self, content: str | bytes) -> None:
        """An invalid event gets an error event, and the session continues. A server error closes it."""
        event_id = None
        try:
            try:
                event = _ClientEvent.model_validate_json(content)
            except ValidationError as error:
                raise _EventError(
                    f"{InvalidMessageError(error)} Send events as JSON objects.", "invalid_json"
                ) from None
            event_id = event.event_id
            await self._handle_event(event)
        except DondoError as error:
            if get_status_code(error) >= 500:
                raise
            await self._send_error(error, event_id)

    async def handle_suspend(self) -> None:
        await self._send_results(self.turn_detection)

    async def send_closing_error(self, error: DondoError) -> None:
        await self._send_results(self.turn_detection)
        if self.turn.words:
            await self._commit_turn(self.received_s)
        await self._send_error(error)

    async def _handle_event(self, event: _ClientEvent) -> None:
        match event.type:
            case "session.update":
                await self._update_session(event.session)
            case "input_audio_buffer.append":
                await self._append_audio(event.audio)
            case "input_audio_buffer.commit":
                if self.received_s <= self.turn.start_s:
                    message = "The input audio buffer is empty. Send input_audio_buffer.append before committing."
                    raise _EventError(message, "input_audio_buffer_commit_empty")
                await self.stream.flush()
                await self._send_results(turn_detection=None)
                await self._commit_turn(self.received_s)
            case "input_audio_buffer.clear":
                await self.stream.flush()
                self.stream.pop_finals()
                self.turn, self.sent_word_count = _Turn(self.received_s), 0
                await self._send_event("input_audio_buffer.cleared")
            case _:
                raise _EventError(
                    "This server only transcribes. The event type must be session.update, input_audio_buffer.append, "
                    "input_audio_buffer.commit or input_audio_buffer.clear.",
                    "invalid_value",
                    "type",
                )

    async def _update_session(self, update: object) -> None:
        if not isinstance(update, dict):
            raise _EventError("session.update needs a `session` object.", "missing_required_parameter", "session")
        try:
            config = self.config.apply_update(update)
        except ValidationError as validation_error:
            error = InvalidMessageError(validation_error)
            raise _EventError(str(error), "invalid_value", f"session.{error.field}") from None
        # Until a model or language is given, there may be no way to select a model.
        if self.is_config_applied or config.audio.input.transcription != self.config.audio.input.transcription:
            await self._apply_config(config)
        self.config = config
        await self._send_session("session.updated")

    async def _apply_config(self, config: SessionConfig) -> None:
        """Configure the stream, and open it so that the worker validates the keywords. An error reverts the change."""
        audio_input, transcription = config.audio.input, config.audio.input.transcription
        model_name = self.url_model_name if is_wildcard_name(transcription.model) else None
        model, code = select_model(self.models, model_name or transcription.model, transcription.get_languages())
        vad = audio_input.turn_detection
        endpoint_s = vad.silence_duration_ms / 1000 if vad else DEFAULT_ENDPOINT_S
        request = OpenStreamRequest(code, audio_input.format.rate, transcription.keywords, endpoint_s)
        previous_settings = self.stream.settings if self.is_config_applied else None
        await self.stream.configure(StreamSettings(model, request, include_partial_words=True))
        await self._send_results(self.turn_detection)
        try:
            await self.stream.open_worker_stream()
        except DondoError:
            if previous_settings:
                await self.stream.configure(previous_settings)
            raise
        self.is_config_applied = True

    async def _append_audio(self, encoded_audio: Any) -> None:
        try:
            content = base64.b64decode(encoded_audio, validate=True)
        except (TypeError, ValueError):
            raise _EventError("`audio` must be a string of Base64-encoded audio.", "invalid_value", "audio") from None
        if not self.is_config_applied:
            await self._apply_config(self.config)
        pcm = self.config.audio.input.format.decode_audio(content)
        self.received_s += self.stream.get_duration_s(pcm)
        await self.stream.process_audio(pcm)
        await self._send_results(self.turn_detection)

    async def _send_results(self, turn_detection: TurnDetection | None) -> None:
        """Send the new words that will not change. With `turn_detection`, each utterance that ended is committed."""
        for final in self.stream.pop_finals():
            await self._send_utterance(final.words, len(final.words), turn_detection)
            self.turn.language, self.sent_word_count = final.language, 0
            if turn_detection:
                await self._stop_speech(final.words[-1].end_s + turn_detection.silence_duration_ms / 1000)
        if words := self.stream.partial_words:
            await self._send_utterance(words, self.stream.stable_word_count, turn_detection)
        elif turn_detection and self.turn.is_speech_started:  # A provisional word was retracted.
            await self._stop_speech(self.stream.processed_s)

    async def _send_utterance(
        self, words: Sequence[Word], stable_word_count: int, turn_detection: TurnDetection | None
    ) -> None:
        turn = self.turn
        if turn_detection and not turn.is_speech_started:
            turn.is_speech_started = True
            turn.start_s = max(0.0, words[0].start_s - turn_detection.prefix_padding_ms / 1000)
            await self._send_event(
                "input_audio_buffer.speech_started", item_id=turn.item_id, audio_start_ms=round(1000 * turn.start_s)
            )
        if new_words := words[self.sent_word_count : stable_word_count]:
            delta = format_delta(new_words, is_first=not turn.words)
            turn.words += new_words
            self.sent_word_count = stable_word_count
            await self._send_transcription("delta", new_words, delta=delta)

    async def _stop_speech(self, end_s: float) -> None:
        end_s = min(end_s, self.received_s)
        await self._send_event(
            "input_audio_buffer.speech_stopped", item_id=self.turn.item_id, audio_end_ms=round(1000 * end_s)
        )
        await self._commit_turn(end_s)

    async def _commit_turn(self, end_s: float) -> None:
        turn, previous_item_id = self.turn, self.previous_item_id
        transcript = format_delta(turn.words, is_first=True)
        await self._send_event("input_audio_buffer.committed", item_id=turn.item_id, previous_item_id=previous_item_id)
        item = {
            "id": turn.item_id,
            "object": "realtime.item",
            "type": "message",
            "role": "user",
            "status": "completed",
            "content": [{"type": "input_audio", "transcript": transcript}],
        }
        for event_type in ("conversation.item.added", "conversation.item.done"):
            await self._send_event(event_type, item=item, previous_item_id=previous_item_id)
        await self._send_transcription(
            "completed",
            turn.words,
            transcript=transcript,
            languages=describe_languages(turn.language),
            usage=describe_usage(end_s - turn.start_s),
        )
        self.turn, self.previous_item_id = _Turn(end_s), turn.item_id

    async def _send_transcription(self, event_suffix: str, words: Sequence[Word], **fields: Any) -> None:
        if self.config.include:
            fields["logprobs"] = describe_log_probs(words)
        await self._send_event(
            f"{TRANSCRIPTION_EVENT}.{event_suffix}", item_id=self.turn.item_id, content_index=0, **fields
        )

    async def _send_session(self, event_type: str) -> None:
        identity = {"id": self.session_id, "object": "realtime.transcription_session", "type": "transcription"}
        await self._send_event(event_type, session=identity | self.config.describe())

    async def _send_error(self, error: DondoError, client_event_id: str | None = None) -> None:
        description = describe_error(str(error), get_status_code(error)) | {"event_id": client_event_id}
        if isinstance(error, _EventError):
            description |= {"code": error.code, "param": error.param}
        await self._send_event("error", error=description)

    async def _send_event(self, event_type: str, **fields: Any) -> None:
        await self.send_json({"type": event_type, "event_id": _generate_id("event"), **fields})


@router.websocket("/realtime")
async def handle_websocket(websocket: WebSocket, model: str | None = None, language: str | None = None) -> None:
    await _RealtimeSession(websocket, model, language).run()
