"""Exporting a checkpoint to ONNX. The output directory is created only if the parity checks pass."""

import logging
import shutil
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from dondo.artifacts import sherpa
from dondo.artifacts.checkpoint import CONFIG_FILE, CONFIG_KEY, ModelInfo, read_config
from dondo.artifacts.export import ONNX_FILE, ExportMetadata, require_weights
from dondo.artifacts.language_model import list_language_models
from dondo.artifacts.transformers_files import TOKENIZER_FILES
from dondo.audio.decoding import Waveform
from dondo.audio.fbank import extract_features
from dondo.errors import DondoError
from dondo.evaluation.leakage import find_fingerprints
from dondo.files import atomic_create_directory, write_json
from dondo.inference.backends.base import Backend
from dondo.inference.backends.onnx_runtime import OnnxBackend, open_session
from dondo.inference.checkpoint import find_checkpoint
from dondo.inference.parity import MAX_TV_DISTANCE, compute_tv_distance, load_sample_speech
from dondo.resources import get_cpu_count

ONNX_TARGET, SHERPA_TARGET = "onnx", "sherpa-onnx"
PARITY_DURATIONS_S = (0.1, 1.01, 4.3, 12.0)  # Odd and even frame counts, and beyond the relative position range.

ParityOutputs = dict[str, np.ndarray]  # Log-probabilities, by parity check.

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class ExportResult:
    precision: str
    megabytes: float
    differences: dict[str, float]  # Total variation distance from the checkpoint, by parity check.


def export_onnx(
    model: str | Path,
    output_directory: Path,
    precision: str = "int8",
    prefix_frames: int | None = None,
    *,
    target: str = ONNX_TARGET,
    language: str | None = None,
) -> ExportResult:
    """Export a checkpoint to ONNX.

    Args:
        model: A run directory, a checkpoint directory or a Hub id.
        output_directory: A new or empty directory.
        precision: "int8" for dynamic quantization, or "fp32".
        prefix_frames: Overrides the length of the model's language prefix.
        target: "onnx" for dondo itself, with the tokenizer, language models and training fingerprints; or
            "sherpa-onnx", with the front end inside the graph.
        language: For sherpa-onnx, the language whose prefix the graph contains.

    Returns:
        The size of the export and the results of its parity checks.

    Raises:
        DondoError: If an argument is invalid or a parity check fails. Nothing is written in either case.
    """
    if precision not in MAX_TV_DISTANCE:
        raise DondoError(f"Unsupported export precision '{precision}'. Use int8 or fp32.")
    if target not in (ONNX_TARGET, SHERPA_TARGET):
        raise DondoError(f"Unsupported export target '{target}'. Use {ONNX_TARGET} or {SHERPA_TARGET}.")
    if language and target == ONNX_TARGET:
        raise DondoError(
            f"An {ONNX_TARGET} export keeps every language. Omit --language, or add --target {SHERPA_TARGET}."
        )
    checkpoint_directory = require_weights(find_checkpoint(model))
    info = ModelInfo.from_directory(checkpoint_directory)
    info = info if prefix_frames is None else info.with_prefix_frames(prefix_frames)
    with atomic_create_directory(output_directory) as staging_directory:
        if target == SHERPA_TARGET:
            expected, actual = _write_sherpa_export(checkpoint_directory, staging_directory, info, precision, language)
        else:
            expected, actual = _write_onnx_export(checkpoint_directory, staging_directory, info, precision)
        differences = {name: compute_tv_distance(expected[name], actual[name]) for name in actual}
        for name, distance in differences.items():
            if not distance <= MAX_TV_DISTANCE[precision]:
                remedy = "Use --precision fp32." if precision == "int8" else "Check the weights for NaN."
                raise DondoError(
                    f"Nothing was written: in the parity check '{name}', the export differs from the checkpoint by "
                    f"{distance:.1%}, over the limit of {MAX_TV_DISTANCE[precision]:.1%}. {remedy}"
                )
        size_bytes = sum(file.stat().st_size for file in staging_directory.iterdir())
    return ExportResult(precision, round(size_bytes / 1e6, 1), differences)


def _write_onnx_export(
    checkpoint_directory: Path, directory: Path, info: ModelInfo, precision: str
) -> tuple[ParityOutputs, ParityOutputs]:
    """Return the outputs of the checkpoint and of the export."""
    expected = _write_graph(checkpoint_directory, directory / ONNX_FILE, info, precision)
    for file in [
        *filter(Path.exists, (checkpoint_directory / name for name in TOKENIZER_FILES)),
        *list_language_models(checkpoint_directory),
        *filter(None, [find_fingerprints(checkpoint_directory)]),
    ]:
        shutil.copyfile(file, directory / file.name)
    write_json(directory / CONFIG_FILE, read_config(checkpoint_directory) | {CONFIG_KEY: info.to_config_entry()})
    log.info("Checking the export's parity with the checkpoint.")
    return expected, _compute_parity_outputs(OnnxBackend(directory / ONNX_FILE), info)


def _write_graph(checkpoint_directory: Path, path: Path, info: ModelInfo, precision: str) -> ParityOutputs:
    """Write the ONNX graph to `path`, and return the checkpoint's own outputs for the parity checks."""
    from dondo.export.graph import build_example_state, trace_graph
    from dondo.export.tracing import prepare_model
    from dondo.inference.backends.pytorch import TorchBackend

    backend = TorchBackend.from_directory(checkpoint_directory, "cpu", "fp32")
    expected, state = _compute_parity_outputs(backend, info), build_example_state(backend.model)
    metadata = ExportMetadata(precision, backend.model.wav2vec2_bert.strides, backend.frame_s)
    trace_graph(prepare_model(backend.model, precision), state, path, metadata.to_properties())
    return expected


def _write_sherpa_export(
    checkpoint_directory: Path, directory: Path, info: ModelInfo, precision: str, language: str | None
) -> tuple[ParityOutputs, ParityOutputs]:
    """Return the outputs of the checkpoint and of the export, both in the export's tokens and frames."""
    code = info.resolve_language(language)
    sherpa.write_tokens(directory, info.vocabulary)

    import torch

    from dondo.export.sherpa import OutputMapping, trace_sherpa_graph
    from dondo.export.tracing import prepare_model
    from dondo.inference.backends.pytorch import TorchBackend

    if code is None and info.prefix_frames and len(info.languages) > 1:
        log.warning("The graph has no language prefix. For one, pass --language: %s.", ", ".join(info.languages))
    backend = TorchBackend.from_directory(checkpoint_directory, "cpu", "fp32")
    mapping, waveforms = OutputMapping(info.vocabulary, backend.stride), _load_parity_waveforms()
    outputs = backend.log_probs([info.add_language_prefix(extract_features(clip), code) for clip in waveforms.values()])
    expected = {name: mapping(torch.tensor(frames)).numpy() for name, frames in zip(waveforms, outputs, strict=True)}
    trace_sherpa_graph(prepare_model(backend.model, precision), info, code, directory / ONNX_FILE)
    log.info("Checking the export's parity with the checkpoint.")
    session = open_session(directory / ONNX_FILE, get_cpu_count())
    return expected, {
        name: session.run(None, {sherpa.INPUT_NAME: sherpa.standardize_waveform(samples)[None]})[0][0]
        for name, samples in waveforms.items()
    }


def _load_parity_waveforms() -> dict[str, Waveform]:
    return {f"{duration_s:g} s": load_sample_speech(duration_s) for duration_s in PARITY_DURATIONS_S}


def _compute_parity_outputs(backend: Backend, info: ModelInfo) -> ParityOutputs:
    """Compute log-probabilities for clips of several lengths, and for a batch of streams with unequal caches."""
    language, outputs = next(iter(info.languages), None), {}
    for name, samples in _load_parity_waveforms().items():
        features = info.add_language_prefix(extract_features(samples), language)
        (outputs[name],) = backend.log_probs([features])
    pool = backend.get_slot_pool(2, 64)  # The streams read the last clip, which is the longest.
    slots = [pool.allocate_slot(), pool.allocate_slot()]
    for slot, frame_count in zip(slots, (16, 96), strict=True):
        backend.step(features[None, :frame_count], [slot], 0)
    steps = [backend.step(np.stack([features[slot.frame_count :][:24] for slot in slots]), slots, 8) for _ in range(8)]
    outputs["streams"] = np.concatenate(np.concatenate(steps))
    return {name: frames[:, : len(info.vocabulary.tokens)] for name, frames in outputs.items()}
