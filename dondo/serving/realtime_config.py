"""The configuration of a Realtime transcription session, in OpenAI's schema. Unknown fields are ignored."""

from functools import cache
from typing import Annotated, Any, Literal, Self

import numpy as np
from pydantic import BaseModel, Field, field_validator, model_validator

from dondo.decoding.greedy import WORD_PAUSE_S
from dondo.inference.stream import DEFAULT_ENDPOINT_S
from dondo.serving.limits import MAX_SAMPLE_RATE_HZ, MIN_SAMPLE_RATE_HZ

G711_CODECS = {"audio/pcmu": "pcm_mulaw", "audio/pcma": "pcm_alaw"}
G711_SAMPLE_RATE_HZ = 8000
MANUAL_COMMIT_MODELS = ("gpt-live-transcribe", "gpt-realtime-whisper")  # They have no VAD in OpenAI's API.
MAX_TURN_SETTING_MS = 60_000


class AudioFormat(BaseModel):
    type: Literal["audio/pcm", "audio/pcmu", "audio/pcma"] = "audio/pcm"
    rate: Annotated[int, Field(ge=MIN_SAMPLE_RATE_HZ, le=MAX_SAMPLE_RATE_HZ)] = 24_000

    @model_validator(mode="after")
    def set_g711_rate(self) -> Self:
        if self.type in G711_CODECS:
            self.rate = G711_SAMPLE_RATE_HZ
        return self

    def decode_audio(self, content: bytes) -> bytes:
        """Return little-endian 16-bit PCM at `rate`."""
        if self.type not in G711_CODECS:
            return content
        return _build_g711_table(G711_CODECS[self.type])[np.frombuffer(content, np.uint8)].tobytes()


class Transcription(BaseModel):
    model: str | None = None
    language: str | None = None
    languages: list[str] = []
    keywords: list[str] = []

    def get_languages(self) -> list[str]:
        return [language for language in self.languages or [self.language] if language]


class TurnDetection(BaseModel):
    """A turn ends with the stream's endpointing: after `silence_duration_ms` without a token."""

    type: Literal["server_vad"] = "server_vad"
    prefix_padding_ms: Annotated[int, Field(ge=0, le=MAX_TURN_SETTING_MS)] = 300
    silence_duration_ms: Annotated[int, Field(ge=0, le=MAX_TURN_SETTING_MS)] = 500

    @model_validator(mode="before")
    @classmethod
    def convert_semantic_vad(cls, values: Any) -> Any:
        """There is no turn detection model, so `semantic_vad` becomes `server_vad` with a longer silence."""
        if isinstance(values, dict) and values.get("type") == "semantic_vad":
            return {"silence_duration_ms": round(1000 * DEFAULT_ENDPOINT_S)}
        return values

    @field_validator("silence_duration_ms")
    @classmethod
    def clamp_silence(cls, duration_ms: int) -> int:
        return max(duration_ms, round(1000 * WORD_PAUSE_S))  # A shorter pause can be inside a word.


class AudioInput(BaseModel):
    format: AudioFormat = AudioFormat()
    transcription: Transcription = Transcription()
    turn_detection: TurnDetection | None = TurnDetection()


class Audio(BaseModel):
    input: AudioInput = AudioInput()


class SessionConfig(BaseModel):
    audio: Audio = Audio()
    include: list[Literal["item.input_audio_transcription.logprobs"]] = []

    def apply_update(self, update: dict[str, Any]) -> Self:
        """Return this configuration with the `session` of a `session.update` event applied.

        An omitted field keeps its value, and null restores the default, except that it disables `turn_detection`.

        Raises:
            ValidationError: If the result is invalid.
        """
        current, changes = self.model_dump(), type(self).model_validate(_merge_values({}, update)).audio.input
        current_input, changed_fields = current["audio"]["input"], changes.transcription.model_fields_set
        if "format" in changes.model_fields_set:
            del current_input["format"]  # The rate of G.711 must not carry over to PCM.
        if changed_fields & {"language", "languages"}:  # Either one replaces both.
            current_input["transcription"] |= {"language": None, "languages": []}
        model_name = changes.transcription.model
        if model_name in MANUAL_COMMIT_MODELS and model_name != self.audio.input.transcription.model:
            current_input["turn_detection"] = None
        return type(self).model_validate(_merge_values(current, update))

    def describe(self) -> dict[str, Any]:
        description = self.model_dump(exclude_none=True)
        audio_input = description["audio"]["input"]
        audio_input.setdefault("turn_detection", None)
        if self.audio.input.format.type in G711_CODECS:
            del audio_input["format"]["rate"]
        return description


def _merge_values(current: dict[str, Any], update: dict[str, Any]) -> dict[str, Any]:
    """JSON Merge Patch (RFC 7396), except that a null `turn_detection` is kept."""
    merged = dict(current)
    for key, value in update.items():
        if isinstance(value, dict):
            merged[key] = _merge_values(current[key] if isinstance(current.get(key), dict) else {}, value)
        elif value is None and key != "turn_detection":
            merged.pop(key, None)
        else:
            merged[key] = value
    return merged


@cache
def _build_g711_table(codec_name: str) -> np.ndarray:
    """The 16-bit sample for each of the 256 code words."""
    import av

    codec: Any = av.CodecContext.create(codec_name, "r")
    codec.sample_rate, codec.layout = G711_SAMPLE_RATE_HZ, "mono"
    return codec.decode(av.Packet(bytes(range(256))))[0].to_ndarray()[0].astype("<i2")
