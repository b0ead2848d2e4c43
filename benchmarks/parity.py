"""Compares log-probabilities with Transformers on real weights: `python -m benchmarks.parity MODEL AUDIO...`."""

import argparse
import tempfile
from pathlib import Path

import numpy as np
import torch
import transformers

from dondo import Recognizer
from dondo.audio.decoding import SAMPLE_RATE, Waveform, load_audio
from dondo.inference.checkpoint import find_checkpoint


def compute_max_difference(directory: str | Path, clips: list[Waveform]) -> float:
    """dondo encodes the clips in batches, and Transformers one at a time, each with its own front end."""
    dondo_log_probs = Recognizer.from_pretrained(directory, device="cpu").log_probs(clips)
    baseline = transformers.AutoModelForCTC.from_pretrained(directory)
    processor = transformers.AutoProcessor.from_pretrained(directory)
    differences = []
    for clip, log_probs in zip(clips, dondo_log_probs, strict=True):
        inputs = processor(audio=clip, sampling_rate=SAMPLE_RATE, return_tensors="pt")
        with torch.inference_mode():
            logits = baseline(inputs["input_features"][:, : inputs["attention_mask"].sum()]).logits[0]
        differences.append(np.abs(logits.log_softmax(dim=-1).numpy() - log_probs).max())
    return float(max(differences))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="trained by dondo")
    parser.add_argument("audio", type=Path, nargs="+")
    parser.add_argument("--base", default="facebook/w2v-bert-2.0")
    args = parser.parse_args()
    transformers.logging.set_verbosity_error()
    trained, clips = find_checkpoint(args.model), [load_audio(path) for path in args.audio]
    print(f"dondo's checkpoint in Transformers: {compute_max_difference(trained, clips):.1e}")
    with tempfile.TemporaryDirectory() as directory:
        processor = transformers.AutoProcessor.from_pretrained(trained)
        processor.save_pretrained(directory)
        torch.manual_seed(0)
        transformers.Wav2Vec2BertForCTC.from_pretrained(
            args.base,
            add_adapter=True,
            vocab_size=len(processor.tokenizer),
            pad_token_id=processor.tokenizer.pad_token_id,
        ).save_pretrained(directory)
        print(f"A Transformers checkpoint, with a new head, in dondo: {compute_max_difference(directory, clips):.1e}")


if __name__ == "__main__":
    main()
