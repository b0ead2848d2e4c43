"""Vosk's websocket protocol: exactly one reply to each audio message, since its clients wait for it."""

from collections.abc import Iterable
from typing import Annotated, Any, Literal

from fastapi import APIRouter, WebSocket
from pydantic import BaseModel, Field, ValidationError

from dondo.decoding.greedy import Word
from dondo.errors import DondoError
from dondo.inference.transcript import Transcript
from dondo.serving.limits import MAX_SAMPLE_RATE_HZ, MIN_SAMPLE_RATE_HZ
from dondo.serving.messages import OpenStreamRequest
from dondo.serving.models import select_model
from dondo.serving.sessions import InvalidMessageError, WebsocketSession
from dondo.serving.streams import StreamSettings

router = APIRouter()


class _StreamConfig(BaseModel):
    sample_rate: Annotated[int, Field(ge=MIN_SAMPLE_RATE_HZ, le=MAX_SAMPLE_RATE_HZ)] = 8000
    words: bool = True
    partial_words: bool = False
    phrase_list: list[str] = []
    max_alternatives: Literal[0] = 0
    model: str | None = None


class _ControlMessage(BaseModel):
    config: _StreamConfig | None = None
    eof: bool = False
    reset: bool = False


class _VoskSession(WebsocketSession):
    def __init__(self, websocket: WebSocket, model_name: str | None, language: str | None) -> None:
        super().__init__(websocket)
        self.model_name, self.languages = model_name, [language] if language else []
        self.config = _StreamConfig()
        self.has_audio = False  # Since the start or the last reset.
        self.sent_partial_words: tuple[Word, ...] = ()

    async def handle_connect(self) -> None:
        await self._set_config(self.config)
        await self.stream.acquire_slot()

    async def handle_message(self, content: str | bytes) -> None:
        if isinstance(content, bytes):
            self.has_audio = True
            await self.stream.process_audio(content)
            finals = self.stream.pop_finals()
            await self.send_json(self._build_result(finals) if finals else self._build_partial_result())
        elif config := (control := _parse_control_message(content)).config:
            await self._set_config(config)
        else:
            await self.stream.flush()
            self.has_audio, self.is_finished = False, control.eof
            await self.send_json(self._build_result(self.stream.pop_finals()))

    async def handle_suspend(self) -> None:
        """The finals wait for the next reply: an extra message would put a blocking client one reply behind."""

    async def send_closing_error(self, error: DondoError) -> None:
        # Jigasi fails on a message that has neither `text` nor `partial`.
        await self.send_json({"error": str(error)} | self._build_result(self.stream.pop_finals()))

    async def _set_config(self, config: _StreamConfig) -> None:
        if config.model is not None:
            raise DondoError("config.model is not supported. Name a served model in the URL, as ?model=NAME.")
        if self.has_audio:
            raise DondoError("The config message must come before the audio.")
        model, code = select_model(self.models, self.model_name, self.languages)
        request = OpenStreamRequest(code, config.sample_rate, config.phrase_list)
        await self.stream.configure(StreamSettings(model, request, config.partial_words))
        self.config = config

    def _build_result(self, finals: list[Transcript]) -> dict[str, Any]:
        self.sent_partial_words = ()
        words = _describe_words(word for final in finals for word in final.words)
        text = {"text": " ".join(final.text for final in finals)}
        return text | {"result": words} if words and self.config.words else text

    def _build_partial_result(self) -> dict[str, Any]:
        """`partial_result` is omitted while it is unchanged, since most messages are shorter than a chunk."""
        if (words := self.stream.partial_words) == self.sent_partial_words:
            return {"partial": self.stream.partial}
        self.sent_partial_words = words
        return {"partial": self.stream.partial, "partial_result": _describe_words(words)}


@router.websocket("/")
async def handle_websocket(websocket: WebSocket, model: str | None = None, language: str | None = None) -> None:
    await _VoskSession(websocket, model, language).run()


def _describe_words(words: Iterable[Word]) -> list[dict[str, Any]]:
    return [{"word": word.text, "start": word.start_s, "end": word.end_s, "conf": word.confidence} for word in words]


def _parse_control_message(text: str) -> _ControlMessage:
    try:
        control = _ControlMessage.model_validate_json(text)
    except ValidationError as error:
        raise InvalidMessageError(error) from None
    if sum(map(bool, (control.config, control.eof, control.reset))) != 1:
        raise DondoError(
            'Invalid message: text must be {"config": {...}}, {"eof": 1} or {"reset": 1}. Audio is binary.'
        )
    return control
