"""A tiny streaming recognizer, and the chunk-masked forward pass that its output must match."""

import numpy as np
import torch
from helpers import SAMPLE, build_baseline_model

from dondo import Recognizer
from dondo.artifacts.checkpoint import ModelInfo, StreamingInfo
from dondo.audio.chunking import CHUNK_SIZES_MS, Chunking
from dondo.audio.decoding import decode_audio
from dondo.audio.online_cmvn import CmvnStats, extract_streaming_features
from dondo.inference.backends.pytorch import TorchBackend
from dondo.model.attention_metadata import PackedMetadata
from dondo.model.wav2vec2_bert import Wav2Vec2BertForCTC, get_subsampling_factor
from dondo.text.vocabulary import Vocabulary

SPEECH = decode_audio(SAMPLE / "dev.opus", "sample", 0, 12).samples
INITIAL_STATS = CmvnStats.from_waveforms([SPEECH[:40_000]])
VOCABULARY = Vocabulary().add_characters(["abcdefghi"])
LEFT_CONTEXT_MS = 1280


def build_recognizer(prefix=1, cache_aware=True, left_context_ms=LEFT_CONTEXT_MS, **changes):
    reference = build_baseline_model(**{"add_adapter": True, "num_hidden_layers": 2} | changes)
    model = Wav2Vec2BertForCTC(reference.config)
    model.load_state_dict(reference.state_dict())
    streaming = StreamingInfo(CHUNK_SIZES_MS, left_context_ms, INITIAL_STATS) if cache_aware else None
    return Recognizer(TorchBackend(model), ModelInfo(VOCABULARY, {"swh": 27, "luo": 20}, prefix, streaming=streaming))


def run_stream(asr, packets, language="swh", chunk_ms=320, **options):
    """Return the log-probabilities and the final transcript."""
    stream, parts = asr.stream(language, chunk_ms, **options), []
    for packet in packets:
        stream.accept(packet)
        parts.append(stream.log_probs)
    transcript = stream.finish()
    return np.concatenate([*parts, stream.log_probs]), transcript


def run_masked_forward(asr, samples, chunk_ms):
    model, prefix = asr.backend.model, asr.info.prefix_frames
    chunking = Chunking.from_milliseconds(
        chunk_ms, asr.info.streaming.left_context_ms, get_subsampling_factor(model.config)
    )
    features = torch.from_numpy(asr.info.add_language_prefix(extract_streaming_features(samples, INITIAL_STATS), "swh"))
    metadata = PackedMetadata.from_lengths([len(features)], chunking.stride, 1, chunking, [prefix])
    with torch.no_grad():
        return model(metadata.pack([features])[None], metadata).logits[0].log_softmax(dim=1).numpy()


def assert_close(actual, expected):
    np.testing.assert_allclose(actual, expected, atol=1e-4, rtol=0)
