from collections import defaultdict

import numpy as np
import pytest
from helpers import SAMPLE, read_lines, write_lines

from benchmarks.layout_writers import write_waxal
from benchmarks.layouts import summarize_rows
from benchmarks.recordings import write_audio
from dondo import normalize
from dondo.artifacts.checkpoint import ModelInfo
from dondo.audio import decoding
from dondo.audio.decoding import decode_audio
from dondo.data import audio_info
from dondo.data.readers import read_corpus
from dondo.inference.recognizer import Recognizer
from dondo.text.vocabulary import Vocabulary


def test_ledger_lists_every_input_row(cli, own_corpus, train_rows, tmp_path):
    train_rows[0]["audio_filepath"] = "gone.wav"
    train_rows[1]["text"] = "m?nd? mwega"
    train_rows[2] = read_lines(own_corpus / "test.jsonl")[0]
    train_rows[3]["domain"] = "farming"
    write_lines(own_corpus / "train.jsonl", train_rows)
    before = {path: path.stat().st_mtime_ns for path in own_corpus.rglob("*")}
    report = cli("prepare", own_corpus, "-o", tmp_path / "out", "--json").json()
    ledger = read_lines(tmp_path / "out" / "ledger.jsonl")
    assert [row["reason"] for row in ledger] == ["missing_audio", "question_marks", "audio_overlap", *[None] * 32]
    assert {name: part["rows"] for name, part in report["splits"].items()} == {"train": 21, "dev": 5, "test": 6}
    first = read_lines(tmp_path / "out" / "train.jsonl")[0]
    assert (first["text"], first["domain"]) == (normalize(train_rows[3]["text"], "swh"), "farming")
    assert cli("audit", tmp_path / "out", "--json").json()["kept"] == 32
    assert before == {path: path.stat().st_mtime_ns for path in own_corpus.rglob("*")}


def test_embedded_audio_is_extracted_and_output_is_relocatable(cli, corpus, tmp_path):
    rows = read_corpus([corpus])
    cli("prepare", write_waxal(rows, tmp_path / "source"), "-o", tmp_path / "out")
    for row in rows:
        row.text = normalize(row.text, row.language)
    assert summarize_rows(read_corpus([(tmp_path / "out").rename(tmp_path / "moved")])) == summarize_rows(rows)


@pytest.fixture(scope="module")
def wav_rows(tmp_path_factory):
    """120 rows of the sample in one WAV file, whose segments decode much faster than Opus."""
    rows, path = read_lines(SAMPLE / "train.jsonl")[68:188], tmp_path_factory.mktemp("wav_rows") / "audio.wav"
    start_s, end_s = rows[0]["offset"], rows[-1]["offset"] + rows[-1]["duration"]
    write_audio(path, decode_audio(SAMPLE / "train.opus", "sample", start_s, end_s - start_s).samples)
    return [row | {"audio_filepath": str(path), "offset": round(row["offset"] - start_s, 3)} for row in rows]


@pytest.mark.parametrize(("speakers", "method", "key"), [(20, "speaker", "speaker"), (2, "sentence", "text")])
def test_created_splits_are_disjoint_and_independent_of_row_order(cli, wav_rows, tmp_path, speakers, method, key):
    rows = [row | {"speaker": f"s{index % speakers}"} for index, row in enumerate(wav_rows)]
    outcomes = []
    for name, ordered in (("a", rows), ("b", rows[::-1])):
        report = cli(
            "prepare", write_lines(tmp_path / f"{name}.jsonl", ordered), "-o", tmp_path / name, "--json"
        ).json()
        assert report["splits_made_by"] == {split: {"swh": method, "tsn": method} for split in ("test", "dev")}
        splits = defaultdict(set)
        for row in read_corpus([tmp_path / name]):
            splits[getattr(row, key)].add(row.split)
        outcomes.append(splits)
    assert {tuple(row_splits) for row_splits in outcomes[0].values()} == {("train",), ("dev",), ("test",)}
    assert outcomes[0] == outcomes[1]


def test_interrupted_prepare_resumes_from_cache(cli, own_corpus, tmp_path, monkeypatch):
    calls, original = [], audio_info.inspect_audio

    def fail_on_25th_call(row):
        calls.append(row.id)
        if len(calls) == 25:
            raise OSError("No space left on device")
        return original(row)

    monkeypatch.setattr(audio_info, "CHUNK_ROWS", 10)
    monkeypatch.setattr(audio_info, "inspect_audio", fail_on_25th_call)
    command = ("prepare", own_corpus, "-o", tmp_path / "out", "--workers", 1, "--json")
    cli(*command, error="No space left")
    cli("audit", tmp_path / "out", error="only partly prepared")
    assert cli(*command).json()["kept"] == 35
    assert len(calls) == 25 + 15
    (own_corpus / "audio" / "train-0.wav").write_bytes(b"changed since")
    assert cli(*command).json()["dropped"] == {"undecodable_audio": 1}


def test_prepare_rejects_overlapping_or_foreign_output(cli, own_corpus, tmp_path):
    cli("prepare", own_corpus, "-o", own_corpus / "clean", error="never written to")
    cli("prepare", own_corpus / "train.jsonl", "-o", own_corpus, error="never written to")
    cli("prepare", own_corpus / "train.jsonl", "-o", own_corpus / "audio", error="not a prepared corpus")
    cli("prepare", own_corpus, "-o", tmp_path / "out")
    cli("prepare", own_corpus, "-o", tmp_path / "out", "--policy", "informal", error="with other policy")


class ToneModel:
    """Maps each of four pitches to a letter and silence to a space, so that the expected output is known."""

    batch_frames, frame_s = 1500, 0.02
    vocabulary = Vocabulary().add_characters(["abcd"])
    pitches = (500, 1000, 2000, 4000)
    bins = (16, 27, 42, 60)

    def log_probs(self, clips):
        levels = [clip[:, list(self.bins)] for clip in clips]
        labels = [np.where(level.max(axis=1) > 1.3, 3 + level.argmax(axis=1), 2) for level in levels]
        return [np.where(np.eye(7)[row], 0, -9).astype(np.float32) for row in labels]

    @classmethod
    def synthesize(cls, words, pauses):
        time = np.arange(2400) / 16_000
        tones = [np.sin(2 * np.pi * pitch * time) * np.hanning(2400) ** 0.2 / 3 for pitch in cls.pitches]
        word_waveforms = [
            np.concatenate([*(tones["abcd".index(letter)] for letter in word), np.zeros(int(pause * 16_000))])
            for word, pause in zip(words, pauses, strict=True)
        ]
        audio = np.concatenate(word_waveforms)
        return audio + np.random.default_rng(0).normal(0, 0.01, len(audio)), np.cumsum(
            [0, *map(len, word_waveforms)]
        ) / 16_000


@pytest.fixture
def tone_model(monkeypatch, run):
    recognizer = Recognizer(ToneModel(), ModelInfo(ToneModel.vocabulary), vad=False)
    monkeypatch.setattr(Recognizer, "from_pretrained", lambda *_, **__: recognizer)
    return run


def generate_words(count, seed):
    rng = np.random.default_rng(seed)
    return ["".join(rng.permutation(list("abcd"))[:3]) for _ in range(count)]


def test_long_clips_are_segmented_at_pauses(cli, tone_model, tmp_path):
    words = generate_words(120, 0)
    audio, starts = ToneModel.synthesize(words, [0.6 if index % 30 == 29 else 0.15 for index in range(120)])
    write_audio(tmp_path / "long.flac", np.concatenate([np.zeros(16_000), audio]))
    write_audio(tmp_path / "wrong.flac", audio[::-1])
    words[100] = "12"
    rows = [
        {"audio": "long.flac", "offset": 1, "text": " ".join(words)},
        {"audio": "wrong.flac", "text": "habari za leo " * 30},
    ]
    cli("prepare", write_lines(tmp_path / "train.jsonl", rows), "-o", tmp_path / "out", "--model", tone_model)
    segments = read_lines(tmp_path / "out" / "train.jsonl")
    expected = [words[:30], words[30:60], words[60:100], words[101:]]
    assert [segment["text"].split() for segment in segments] == expected
    assert [segment["offset"] for segment in segments[:3]] == pytest.approx(
        [1, starts[30] + 0.7, starts[60] + 0.7], abs=0.06
    )
    ledger = read_lines(tmp_path / "out" / "ledger.jsonl")
    assert [segment["reason"] for segment in ledger[0]["pieces"]] == [None, None, None, "digits", None]
    assert [row["reason"] for row in ledger] == [None, "unaligned"]


def test_rows_over_the_clip_limit_are_segmented_without_their_test_audio(cli, tone_model, tmp_path, monkeypatch):
    monkeypatch.setattr(decoding, "MAX_CLIP_S", 8)
    sentences = [generate_words(8, seed) for seed in range(3)]
    audio, starts = ToneModel.synthesize([word for sentence in sentences for word in sentence], [0.15] * 24)
    write_audio(tmp_path / "long.wav", audio)
    texts = [" ".join(sentence) for sentence in sentences]
    rows = [
        {"audio": "long.wav", "text": ". ".join(texts), "split": "train"},
        {"audio": "long.wav", "offset": starts[16] + 0.6, "duration": 3, "text": "abc", "split": "test"},
    ]
    (tmp_path / "source").mkdir()
    manifest = write_lines(tmp_path / "source" / "rows.jsonl", rows)
    assert "dondo align" in cli("audit", manifest, "--json").json()["findings"]["over_limit"]["examples"][0]["detail"]
    report = cli("prepare", manifest, "-o", tmp_path / "out", "--model", tone_model, "--json").json()
    assert report["pieces"] == {"kept": 2, "dropped": {"audio_overlap": 1}}
    assert [segment["text"] for segment in read_lines(tmp_path / "out" / "train.jsonl")] == texts[:2]


def test_audit_ranks_swapped_transcripts_first(cli, tone_model, tmp_path):
    rows = []
    for index in range(8):
        words = generate_words(12, index)
        write_audio(tmp_path / f"{index}.wav", ToneModel.synthesize(words, [0.15] * 12)[0])
        rows.append({"audio": f"{index}.wav", "text": " ".join(words)})
    rows[2]["text"], rows[5]["text"] = rows[5]["text"], rows[2]["text"]
    mismatches = cli("audit", write_lines(tmp_path / "m.jsonl", rows), "--model", tone_model, "--json").json()[
        "suspects"
    ]
    assert {mismatch["id"] for mismatch in mismatches[:2]} == {"2.wav", "5.wav"}
    assert mismatches[1]["cer"] > 30 > mismatches[2]["cer"]
