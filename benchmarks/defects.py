"""Injects defects into a copy of a corpus and checks that the audit finds each.

python -m benchmarks.defects CORPUS DIRECTORY [--model MODEL]
"""

import argparse
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.recordings import run_dondo_json, write_audio
from dondo.audio.decoding import SAMPLE_RATE, Waveform, decode_audio
from dondo.data.readers import read_corpus
from dondo.files import read_text, write_json_lines

Row = dict[str, Any]


def inject_defects(corpus: Path, directory: Path) -> dict[str, tuple[str, str]]:
    """Write manifests with defects. For each defect, the id of its row and the kind of finding that it should give."""
    directory.mkdir(parents=True, exist_ok=True)
    splits: dict[str, list[Row]] = {"train": [], "dev": [], "test": []}
    for row in read_corpus([corpus]):
        fields = {"id": row.id, "audio": row.audio, "offset": row.offset_s, "duration": row.duration_s}
        splits[str(row.split)].append(fields | {"text": row.text, "language": row.language, "speaker": row.speaker})
    clean = [row for row in splits["train"] if row["language"] == "swh" and row["duration"] < 10]
    clean = list({row["text"]: row for row in clean if not any(map(str.isdigit, row["text"]))}.values())
    target_rows, held_out = iter(clean), iter(splits["test"])
    injected = {}

    def decode_row(row: Row) -> Waveform:
        return decode_audio(
            row["audio"], "", row["offset"] or 0, row["duration"] if row["offset"] is not None else None
        ).samples

    def inject(name: str, kind: str, edit: Callable[[Row], Row]) -> None:
        row = next(target_rows)
        row.update(edit(row))
        injected[name] = (row["id"], kind)

    def write_recording(name: str, audio: np.ndarray, sample_rate: int = SAMPLE_RATE) -> Row:
        return {
            "audio": str(write_audio(directory / name, audio, sample_rate).absolute()),
            "offset": None,
            "duration": None,
        }

    def write_file(name: str, content: bytes) -> Row:
        (directory / name).write_bytes(content)
        return {"audio": name, "offset": None}

    def copy_row(row: Row, *keys: str) -> Row:
        return {key: row[key] for key in ("audio", "offset", "duration", *keys)}

    def reencode(row: Row, name: str, sample_rate: int, pad_s: float = 0, gain: float = 1) -> Row:
        audio = np.pad(gain * decode_row(row), int(pad_s * SAMPLE_RATE))
        return write_recording(name, audio, sample_rate) | {"text": row["text"], "language": row["language"]}

    def truncate_audio(row: Row) -> Row:
        content = write_audio(directory / "cut.wav", decode_row(row)).read_bytes()
        return write_file("cut.wav", content[: len(content) // 2])

    def inject_text(name: str, kind: str, pattern: str, language: str = "swh") -> None:
        inject(name, kind, lambda row: {"text": pattern.format(row["text"]), "language": language})

    def set_speaking_rate(row: Row, characters_per_s: float) -> Row:
        return {"text": ("baki " * 99)[: int(characters_per_s * row["duration"])]}

    def tile_audio(row: Row, name: str, seconds: int) -> Row:
        return write_recording(name, np.resize(decode_row(row), seconds * SAMPLE_RATE))

    inject("missing file", "missing_audio", lambda row: {"audio": "gone.wav"})
    inject("no file name", "missing_audio", lambda row: {"audio": ""})
    inject("empty file", "undecodable_audio", lambda row: write_file("empty.wav", b""))
    inject(
        "web page saved as audio", "undecodable_audio", lambda row: write_file("page.mp3", b"<html>Not found</html>")
    )
    inject("truncated file", "wrong_duration", truncate_audio)
    inject("digital silence", "silent_audio", lambda row: write_recording("silent.wav", 0 * decode_row(row)))
    inject("dead microphone", "silent_audio", lambda row: write_recording("faint.wav", decode_row(row) / 3000))
    inject("clipping", "clipped_audio", lambda row: write_recording("loud.flac", np.clip(30 * decode_row(row), -1, 1)))
    inject("a 50 ms clip", "too_short", lambda row: write_recording("blip.wav", decode_row(row)[:800]))
    inject("a 70 s clip", "too_long", lambda row: tile_audio(row, "long.flac", 70))
    inject("telephone audio", "low_sample_rate", lambda row: write_recording("phone.wav", decode_row(row), 8000))
    inject_text("empty transcript", "empty_text", "")
    inject_text("only a marker", "empty_text", "[noise]")
    inject_text("replacement characters", "damaged_text", "m\ufffdnd\ufffd {}")
    inject_text("spreadsheet error", "damaged_text", "#NAME?")
    inject_text("letters lost to ?", "question_marks", "m?nd? {}")
    inject_text("UTF-8 read as cp1252", "repaired_text", "mÅ©ndÅ© {}", "kik")
    inject_text("markers", "markers", "(pause) {} [cs]")
    inject_text("an unlisted marker", "unknown_marker", "{} [kicheko]")
    inject_text("digits", "digits", "{} 1984")
    inject_text("homoglyphs", "lookalikes", "εyε {}", "twi")
    inject_text("3 and ) typed for letters", "typed_letters", "3y3 )d) {}", "twi")
    inject_text("a Cyrillic letter", "foreign_script", "n\u0430 {}")
    inject_text("a stray letter", "stray_characters", "señor {}")
    inject("text too dense for CTC", "too_dense", lambda row: set_speaking_rate(row, 40))
    inject(
        "one word for a long clip", "speaking_rate", lambda row: tile_audio(row, "slow.flac", 20) | {"text": "Ndiyo"}
    )
    inject("no language", "no_language", lambda row: {"language": None})
    inject("repeated row", "duplicate_audio", lambda row: copy_row(clean[-1], "text"))
    injected["repeated row"] = (clean[-1]["id"], "duplicate_audio")  # The later of the two is the one reported.
    inject("one recording, two transcripts", "conflicting_text", lambda row: copy_row(clean[-2]))
    inject("test row in train", "audio_overlap", lambda row: copy_row(next(held_out), "text"))
    inject("test row as MP3 in train", "audio_overlap", lambda row: reencode(next(held_out), "again.mp3", 44100))
    inject(
        "test row as padded, quieter AAC",
        "audio_overlap",
        lambda row: reencode(next(held_out), "a.m4a", 22050, 0.4, 0.3),
    )
    inject("dev row at 8 kHz in train", "audio_overlap", lambda row: reencode(splits["dev"][0], "again.wav", 8000))

    sentence = next(row for row in held_out if row["language"] == "swh")
    next(target_rows)["text"] = sentence["text"]
    injected["test sentence in train"] = (sentence["id"], "text_overlap")
    speaker = next(held_out)
    speaker["speaker"] = next(target_rows)["speaker"] = "planted"
    injected["test speaker in train"] = (speaker["id"], "speaker_overlap")
    duplicate_id = next(target_rows)["id"]
    inject("repeated id", "duplicate_id", lambda row: {"id": duplicate_id})
    one, other = next(target_rows), next(target_rows)
    one["text"], other["text"] = other["text"], one["text"]
    injected |= {f"swapped transcripts, {n}": (row["id"], "text_mismatch") for n, row in enumerate((one, other), 1)}

    for split, rows in splits.items():
        write_json_lines(directory / f"{split}.jsonl", rows)
    return injected


def check_findings(rows_file: Path, injected: dict[str, tuple[str, str]]) -> dict[str, bool]:
    rows = [json.loads(line) for line in read_text(rows_file).split("\n") if line]
    findings = {(row["id"], kind) for row in rows for kind in row["findings"]}
    return {name: expected in findings for name, expected in injected.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", type=Path, help="with train, dev and test splits, and some Swahili")
    parser.add_argument("directory", type=Path)
    parser.add_argument("--model", help="needed for the swapped transcripts")
    args = parser.parse_args()
    injected, rows = inject_defects(args.corpus, args.directory), args.directory / "out" / "rows.jsonl"
    model = ("--model", args.model) if args.model else ()
    report = run_dondo_json("audit", args.directory, "-o", rows, "--html", rows.with_name("audit.html"), *model)
    results = check_findings(rows, injected)
    for name, found in results.items():
        print(f"{'found ' if found else 'MISSED'} {name} ({injected[name][1]})")
    print(f"{sum(results.values())} of {len(results)} found. The most suspect rows:")
    defect = {row: name for name, (row, _) in injected.items()}
    for suspect in report["suspects"]:
        print(f"{suspect['cer']:6.0f} {suspect['id']} {defect.get(suspect['id'], '')}")


if __name__ == "__main__":
    main()
