"""Other Transformers ASR models, such as Whisper and MMS, behind the `Transcriber` interface."""

import logging
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from transformers import pipeline
from transformers.models.whisper.tokenization_whisper import LANGUAGES as WHISPER_LANGUAGES

from dondo.artifacts.checkpoint import ModelInfo
from dondo.audio.decoding import SAMPLE_RATE, Waveform
from dondo.audio.fbank import compute_frame_count
from dondo.errors import AudioError, DondoError
from dondo.inference.offline import AudioSource, ProgressCallback
from dondo.inference.segmentation import MAX_UNSEGMENTED_S
from dondo.inference.transcript import Transcript
from dondo.model.loading import silence_transformers
from dondo.model.precision import choose_device, choose_dtype
from dondo.text.languages import resolve_language_code

BUFFER_S = 240
WHISPER_BATCH_SIZE = 8

log = logging.getLogger(__name__)


def _fill_buffer(sources: Iterator[AudioSource]) -> Iterator[tuple[Waveform | AudioError, str | None]]:
    """Decode the next sources, until `BUFFER_S` of audio is in memory."""
    sample_count = 0
    while sample_count < BUFFER_S * SAMPLE_RATE and (source := next(sources, None)):
        try:
            clip = np.concatenate(list(source.read_blocks()))
        except AudioError as error:
            yield error, source.language
        else:
            sample_count += len(clip)
            yield clip, source.language


class TransformersBaseline:
    """A Transformers `automatic-speech-recognition` pipeline. Remote code is never run."""

    def __init__(self, model: str, *, device: str | None = None, precision: str | None = None) -> None:
        torch_device = choose_device(device)
        self.info = ModelInfo()
        self.unsupported_languages: set[str] = set()
        try:
            with silence_transformers():
                self.pipeline = pipeline(
                    "automatic-speech-recognition",
                    str(Path(model).expanduser()) if model.startswith("~") else model,
                    device=torch_device,
                    dtype=choose_dtype(precision, torch_device),
                    trust_remote_code=False,
                )
        except (OSError, ValueError, KeyError) as error:
            cause = str(error).strip().partition("\n")[0]
            raise DondoError(f"Transformers cannot load {model} as a speech recogniser: {cause}") from None
        if self.pipeline.model.main_input_name == "input_ids":
            raise DondoError(f"{model} is a text model. Give a speech recogniser.")

    def transcribe_each(
        self, sources: Sequence[AudioSource], on_progress: ProgressCallback
    ) -> Iterator[Transcript | AudioError]:
        pending, total_s = iter(sources), 0.0
        while buffer := list(_fill_buffer(pending)):
            clips = [(clip, code) for clip, code in buffer if not isinstance(clip, AudioError)]
            transcripts = iter(self.transcribe([clip for clip, _ in clips], [code for _, code in clips]))
            on_progress(total_s := total_s + sum(len(clip) for clip, _ in clips) / SAMPLE_RATE)
            yield from (clip if isinstance(clip, AudioError) else next(transcripts) for clip, _ in buffer)

    def transcribe(self, audio: list[Waveform], language: Sequence[str | None]) -> list[Transcript]:
        texts = [""] * len(audio)
        group_keys = [
            (code, len(clip) > MAX_UNSEGMENTED_S * SAMPLE_RATE) for code, clip in zip(language, audio, strict=True)
        ]
        for group_key in dict.fromkeys(group_keys):
            indices = [
                index
                for index, clip in enumerate(audio)
                if group_keys[index] == group_key and compute_frame_count(len(clip))
            ]
            clips = [{"raw": audio[index], "sampling_rate": SAMPLE_RATE} for index in indices]
            with silence_transformers():
                results = self.pipeline(clips, **self._configure_pipeline(*group_key)) if clips else []
            for index, result in zip(indices, results, strict=True):
                texts[index] = result["text"].strip()
        return [
            Transcript(text, code, (), duration_s=len(clip) / SAMPLE_RATE)
            for text, code, clip in zip(texts, language, audio, strict=True)
        ]

    def _configure_pipeline(self, code: str | None, is_long: bool) -> dict[str, Any]:
        """Select the language in the way that the architecture requires, and return the pipeline's arguments."""
        model, tokenizer = self.pipeline.model, self.pipeline.tokenizer
        if model.config.model_type == "whisper":
            # Only Whisper is batched: it pads every clip to one length, while padding changes other models' outputs.
            settings: dict[str, Any] = {"num_beams": 1}
            if getattr(model.generation_config, "is_multilingual", False):
                names = [name for name in WHISPER_LANGUAGES if f"<|{name}|>" in model.generation_config.lang_to_id]
                settings |= {"task": "transcribe", "language": self._find_language_name(code, names)}
            return {
                "generate_kwargs": settings,
                "return_timestamps": is_long,
                "batch_size": 1 if is_long else WHISPER_BATCH_SIZE,
            }
        if getattr(tokenizer, "target_lang", None):  # MMS has an adapter and a vocabulary for each language.
            if (name := self._find_language_name(code, tokenizer.vocab, required=True)) != tokenizer.target_lang:
                tokenizer.set_target_lang(name)
                model.load_adapter(name)
        elif model.config.model_type.startswith("seamless_m4t"):
            names = model.generation_config.text_decoder_lang_to_code_id
            return {"generate_kwargs": {"tgt_lang": self._find_language_name(code, names, required=True)}}
        return {"chunk_length_s": MAX_UNSEGMENTED_S} if is_long else {}

    def _find_language_name(self, code: str | None, names: Sequence[str], *, required: bool = False) -> str | None:
        if name := next((name for name in names if resolve_language_code(name) == code), None):
            return name
        if required:
            cause = f"has no language '{code}'" if code else "must be told the language"
            raise DondoError(f"This baseline {cause}. Select rows with --language, using the model's own code.")
        if code and code not in self.unsupported_languages:
            self.unsupported_languages.add(code)
            log.warning("This baseline has no language '%s', so it detects the language itself.", code)
        return None
