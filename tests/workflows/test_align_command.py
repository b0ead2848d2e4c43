"""`dondo align`, with a mock backend."""

import numpy as np
import pytest
from helpers import read_lines
from praatio.textgrid import openTextgrid
from tones import LateToneModel

from benchmarks.recordings import write_audio
from dondo.artifacts.checkpoint import ModelInfo
from dondo.audio.decoding import Gap
from dondo.data.utterance import Utterance
from dondo.inference.recognizer import Recognizer
from dondo.workflows import align

NO_SPLITS = ("--dev-share", 0, "--test-share", 0, "--workers", 1)


@pytest.fixture
def recognizer(monkeypatch):
    result = Recognizer(LateToneModel(), ModelInfo(LateToneModel.vocabulary, {"kik": 15}), vad=False)
    monkeypatch.setattr(Recognizer, "from_pretrained", lambda *_, **__: result)
    return result


@pytest.fixture
def model(recognizer, tmp_path):
    (tmp_path / "model").mkdir()
    (tmp_path / "model" / "config.json").write_text("{}")
    return tmp_path / "model"


def write_recording(path, seed):
    """Write two sentences of 3.6 s, with words 0.6 s apart, after 1 s of silence. Return their texts."""
    rng = np.random.default_rng(seed)
    words = ["".join(rng.permutation(list("abcd"))[:3]) for _ in range(12)]
    path.parent.mkdir(parents=True, exist_ok=True)
    write_audio(path, LateToneModel.synthesize(1.0, *(part for word in words for part in (word, 0.15))))
    return " ".join(words[:6]), " ".join(words[6:])


@pytest.fixture
def pair(tmp_path):
    first, second = write_recording(tmp_path / "chapter 1.wav", 0)
    (tmp_path / "text.txt").write_text(f'\ufeff1 "{first.capitalize()}."\r\n2 {second}\r\n', encoding="utf-8")
    return tmp_path / "chapter 1.wav", tmp_path / "text.txt", first, second


def test_related_language_model_writes_corpus_ctm_and_textgrid(cli, model, pair, tmp_path):
    audio, text, first, second = pair
    output = tmp_path / "out"
    command = ("align", model, audio, text, "-o", output, "-l", "Swahili", "--format", "ctm", "--format", "textgrid")
    assert "Kept 2 segments; dropped 2 unspoken_text" in cli(*command, *NO_SPLITS).out
    rows = read_lines(output / "train.jsonl")
    assert [(row["text"], row["language"]) for row in rows] == [(first, "swh"), (second, "swh")]
    assert [row["offset"] for row in rows] == pytest.approx([0.5, 4.52], abs=0.06)
    assert all(row["alignment_confidence"] > 0.9 for row in rows)
    assert cli("audit", output, "--json", "--workers", 1).json()["kept"] == 2

    lines = [line.split() for line in (output / "ctm" / "chapter 1.ctm").read_text().splitlines()]
    assert [(line[0], line[1], line[4]) for line in lines] == [
        ("chapter_1", "1", w) for w in f"{first} {second}".split()
    ]
    assert [float(line[2]) for line in lines] == pytest.approx(1 + 0.6 * np.arange(12), abs=0.06)
    grid_path = output / "textgrid" / "chapter 1.TextGrid"
    grid = openTextgrid(str(grid_path), includeEmptyIntervals=False)
    assert [entry.label for entry in grid.getTier("segments").entries] == [f'"{first.capitalize()}."', second]
    assert len(grid.getTier("words").entries) == 12

    grid_path.write_text("corrected in Praat")
    cli(*command, *NO_SPLITS, error="--overwrite")
    assert grid_path.read_text() == "corrected in Praat"


def test_directory_resumes_and_reports_every_recording(cli, model, tmp_path, monkeypatch):
    audio, text, output = tmp_path / "audio", tmp_path / "text", tmp_path / "out"
    text.mkdir()
    for seed, name in enumerate(["a", "b", "c"]):
        (text / f"{name.upper()}.txt").write_text("\n".join(write_recording(audio / "book" / f"{name}.wav", seed)))
    (text / "C.txt").rename(text / "broken.txt")
    (audio / "broken.wav").write_bytes(b"not audio")
    encoded_ids, compute_emissions = [], align.compute_emissions

    def fail_on_second_call(recognizer, row, language):
        encoded_ids.append(row.id)
        if len(encoded_ids) == 2:
            raise OSError("No space left on device")
        return compute_emissions(recognizer, row, language)

    monkeypatch.setattr(align, "compute_emissions", fail_on_second_call)
    command = ("align", model, audio, text, "-o", output, "--json", *NO_SPLITS)
    cli(*command, error="No space left")
    result = cli(*command)
    assert (result.json()["kept"], result.json()["dropped"]) == (4, {"missing_text": 1, "undecodable_audio": 1})
    assert "taken to be in kik" in result.err
    assert cli(*command, "--max-duration-s", 2.5).json()["kept"] > 4
    assert encoded_ids == ["book/a", "book/b", "book/b", "broken"]
    cli(*command, "-l", "swh", error="with other languages")


def test_multilingual_model_needs_a_related_language(cli, recognizer, model, pair, tmp_path):
    recognizer.info = ModelInfo(LateToneModel.vocabulary, {"kik": 15, "sna": 26}, 16, prefix_optional=False)
    command = ("align", model, *pair[:2], "-o", tmp_path / "out", "-l", "swh", *NO_SPLITS)
    cli(*command, error="--model-language")
    assert not (tmp_path / "out").exists()
    cli(*command, "--model-language", "Kikuyu")
    assert read_lines(tmp_path / "out" / "train.jsonl")[1]["offset"] == pytest.approx(4.52, abs=0.06)


def test_times_include_gaps_in_the_container(recognizer, pair, monkeypatch):
    row = Utterance("a", str(pair[0]))
    expected = align.compute_emissions(recognizer, row, None)
    iter_blocks = Utterance.iter_blocks

    def read_with_gap(self):
        reader = iter_blocks(self)
        monkeypatch.setattr(type(reader), "gaps", property(lambda _: [Gap(2, 5)], lambda *_: None), raising=False)
        return reader

    monkeypatch.setattr(Utterance, "iter_blocks", read_with_gap)
    actual = align.compute_emissions(recognizer, row, None)
    assert actual.times_s == pytest.approx(expected.times_s + 5 * (expected.times_s > 1.999))
    assert actual.duration_s == pytest.approx(expected.duration_s + 5)


@pytest.mark.parametrize(
    ("audio", "text", "message"),
    [
        ("text.txt", "chapter 1.wav", "Give the recording first"),
        ("absent.wav", "text.txt", "does not exist"),
        (".", "text.txt", "TEXT must be one too"),
        (".", ".", "Name each text after its recording"),
        ("chapter 1.wav", "utf16.txt", "UTF-8"),
        ("chapter 1.wav", "subtitles.srt", "Save only its words"),
        ("rows.jsonl", "text.txt", "prepare --model"),
    ],
)
def test_invalid_input_is_rejected_before_the_model_is_loaded(cli, pair, tmp_path, audio, text, message):
    for name in ("utf16.txt", "subtitles.srt", "rows.jsonl"):
        (tmp_path / name).write_text("abc", encoding="utf-16-le")
    cli("align", "no-model", tmp_path / audio, tmp_path / text, "-o", tmp_path / "out", error=message)


def test_wrong_text_gives_a_warning_and_no_corpus(cli, model, pair, tmp_path):
    pair[1].write_text("hii si habari ya leo wala ya jana")
    result = cli("align", model, *pair[:2], "-o", tmp_path / "out", *NO_SPLITS, error="No row is usable")
    assert "words were found in chapter 1" in result.err
