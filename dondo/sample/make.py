"""Generate the sample corpus from the sentence lists with espeak-ng: `python -m dondo.sample.make`."""

import subprocess
from collections import defaultdict
from pathlib import Path

import av
import numpy as np

from dondo.audio.decoding import SAMPLE_RATE, Waveform, decode_audio
from dondo.files import read_text, write_json_lines

SAMPLE_DIRECTORY = Path(__file__).parent
VOICES = {"swh": "sw", "tsn": "tn"}
WORDS_PER_MINUTE_BY_VARIANT = {"m3": 150, "f2": 165}
SILENCE_BETWEEN_CLIPS = np.zeros(SAMPLE_RATE // 10, np.float32)


def synthesize_speech(sentence: str, voice: str, words_per_minute: int) -> Waveform:
    command = ["espeak-ng", "-v", voice, "-s", str(words_per_minute), "--stdout", sentence]
    return decode_audio(subprocess.run(command, check=True, capture_output=True).stdout, sentence).samples


def write_opus(path: Path, samples: Waveform) -> None:
    with av.open(path, "w", format="ogg") as container:
        stream = container.add_stream("libopus", rate=SAMPLE_RATE, layout="mono", bit_rate=14_000)
        frame = av.AudioFrame.from_ndarray(samples[None], format="flt", layout="mono")
        frame.sample_rate = SAMPLE_RATE
        container.mux([*stream.encode(frame), *stream.encode(None)])


def main() -> None:
    clips = defaultdict(list)
    for language, voice in VOICES.items():
        for line_index, sentence in enumerate(read_text(SAMPLE_DIRECTORY / f"{language}.txt").splitlines()):
            split = {3: "test", 7: "dev"}.get(line_index % 10, "train")
            for variant, words_per_minute in WORDS_PER_MINUTE_BY_VARIANT.items():
                row = {"text": sentence, "language": language, "speaker": f"espeak-{voice}-{variant}"}
                clips[split].append((row, synthesize_speech(sentence, f"{voice}+{variant}", words_per_minute)))
    for split, split_clips in clips.items():
        rows, offset_samples = [], 0
        for row, samples in split_clips:
            times = {"offset": round(offset_samples / SAMPLE_RATE, 3), "duration": round(len(samples) / SAMPLE_RATE, 3)}
            rows.append({"audio_filepath": f"{split}.opus", **times, **row})
            offset_samples += len(samples) + len(SILENCE_BETWEEN_CLIPS)
        write_opus(
            SAMPLE_DIRECTORY / f"{split}.opus",
            np.concatenate([part for _, clip in split_clips for part in (clip, SILENCE_BETWEEN_CLIPS)]),
        )
        write_json_lines(SAMPLE_DIRECTORY / f"{split}.jsonl", rows)


if __name__ == "__main__":
    main()
