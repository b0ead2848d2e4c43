"""The usual Transformers recipe for w2v-BERT, for `time_to_accuracy`. It trains for a time, and prints its dev CER.

dondo reads the corpus and normalises the text, so that both sides have the same rows and the same score.
"""

import argparse
import json
import sys
import tempfile
import time
from typing import Any

import jiwer
import torch
import transformers

from benchmarks.systems import pad_rows
from dondo import normalize
from dondo.audio.decoding import SAMPLE_RATE
from dondo.data.readers import ReadOptions, read_corpus, select_split
from dondo.model.precision import autocast, choose_device, choose_dtype
from dondo.text.vocabulary import Vocabulary
from dondo.training.model_init import build_processor
from dondo.training.trainer import build_training_arguments

WARMUP_STEPS = 10
MAX_CLIP_S = 20  # The usual limit. Longer clips cost the baseline far more per second.
EVALUATION_RATIOS = (0.5, 0.75, 1)  # Of the budget.


class TimeBudgetCallback(transformers.TrainerCallback):
    """Stops training at the time budget. Evaluation time is not counted against the baseline."""

    def __init__(self, args: argparse.Namespace, score: Any) -> None:
        self.args, self.score = args, score
        self.paused_s, self.evaluation_count = 0.0, 0

    @property
    def seconds(self) -> float:
        return time.time() - self.args.started - self.paused_s

    def get_lr_factor(self, step: int) -> float:
        """Falls to zero over the second half of the budget."""
        return min((step + 1) / WARMUP_STEPS, 1, max(0, 2 - 2 * self.seconds / self.args.budget_s))

    def on_log(self, args: Any, state: Any, control: Any, logs: dict[str, Any], **_: Any) -> None:
        if "loss" in logs:
            print(f"Step {state.global_step}, {self.seconds:.0f} s: loss {float(logs['loss']):.2f}", file=sys.stderr)

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        control.should_training_stop = (seconds := self.seconds) >= self.args.budget_s
        if seconds >= EVALUATION_RATIOS[self.evaluation_count] * self.args.budget_s:
            started_at, cer = time.time(), self.score()
            self.paused_s += (elapsed_s := time.time() - started_at)
            self.evaluation_count += 1
            print(json.dumps({"seconds": seconds + elapsed_s, "cer": cer}), flush=True)
            print(
                f"Step {state.global_step}, {seconds:.0f} s and {elapsed_s:.0f} s to score: CER {cer:.1f}",
                file=sys.stderr,
            )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus")
    for name, kind in (("layers", int), ("rate", float), ("clips", int), ("language", str)):
        parser.add_argument(f"--{name}", type=kind, required=True)
    for name in ("started", "budget-s"):
        parser.add_argument(f"--{name}", type=float, required=True)
    args = parser.parse_args()
    transformers.logging.set_verbosity_error()
    dtype = choose_dtype("auto", device := choose_device())
    corpus = read_corpus([args.corpus], ReadOptions(languages=[args.language]))
    for row in corpus:
        row.text = normalize(row.text or "", args.language)
    train = [row for row in select_split(corpus, "train", args.corpus) if not any(map(str.isdigit, row.text or ""))]
    train = [row for row in train if row.get_expected_duration_s() <= MAX_CLIP_S]
    dev = select_split(corpus, "dev", args.corpus)
    vocabulary = Vocabulary().add_characters(row.text or "" for row in train)
    processor = build_processor(vocabulary)

    def extract_inputs(row: Any) -> Any:
        return processor(audio=row.decode().samples, sampling_rate=SAMPLE_RATE, return_tensors="pt")

    rows = [
        {
            "input_features": extract_inputs(row).input_features[0],
            "labels": torch.tensor(vocabulary.encode(row.text or "")),
        }
        for row in train
    ]
    dev_features = list(map(extract_inputs, dev))
    torch.manual_seed(0)
    settings = {"add_adapter": True, "layerdrop": 0.0, "mask_time_prob": 0.0, "ctc_loss_reduction": "mean"}
    sizes = {
        "num_hidden_layers": args.layers,
        "vocab_size": len(vocabulary.tokens),
        "pad_token_id": vocabulary.blank_id,
    }
    model = transformers.Wav2Vec2BertForCTC.from_pretrained("facebook/w2v-bert-2.0", **settings, **sizes).to(device)

    def compute_dev_cer() -> float:
        model.eval()
        with torch.no_grad(), autocast(device, dtype):
            texts = [processor.decode(model(**item.to(device)).logits[0].argmax(dim=-1)) for item in dev_features]
        return 100 * jiwer.cer([row.text or "" for row in dev], [normalize(text, args.language) for text in texts])

    budget = TimeBudgetCallback(args, compute_dev_cer)
    optimizer = torch.optim.AdamW(model.parameters(), args.rate, weight_decay=0.0, fused=True)
    with tempfile.TemporaryDirectory() as directory:
        # Grouping puts the longest clips first, and single clips have no padding to save.
        order = "group_by_length" if args.clips > 1 else "random"
        options = {"per_device_train_batch_size": args.clips, "train_sampling_strategy": order}
        trainer = transformers.Trainer(
            model,
            build_training_arguments(directory, device, dtype, num_train_epochs=1000, logging_steps=10, **options),
            train_dataset=rows,
            data_collator=pad_rows,
            processing_class=processor.feature_extractor,
            optimizers=(optimizer, torch.optim.lr_scheduler.LambdaLR(optimizer, budget.get_lr_factor)),
            callbacks=[budget],
        )
        trainer.remove_callback(transformers.PrinterCallback)
        trainer.train()


if __name__ == "__main__":
    main()
