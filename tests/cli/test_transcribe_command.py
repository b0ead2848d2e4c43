import csv
import json
import shutil
from itertools import pairwise

import pytest
from helpers import read_lines, write_lines

from dondo import Recognizer, Transcript, Word
from dondo.inference.subtitles import build_cues, format_srt, format_vtt


@pytest.fixture
def recordings(corpus, tmp_path):
    directory = tmp_path / "calls"
    for index, name in enumerate(("a.wav", "b.WAV", "march/a.wav")):
        (directory / name).parent.mkdir(exist_ok=True)
        shutil.copy(corpus / "audio" / f"test-{index}.wav", directory / name)
    (directory / "notes.txt").write_text("not audio")
    return directory


def read_csv(path):
    with path.open(encoding="utf-8", newline="") as file:
        return list(csv.reader(file))


def test_directory_input_matches_python_api_in_every_format(cli, baseline_checkpoint, recordings, tmp_path):
    expected = Recognizer.from_pretrained(baseline_checkpoint).transcribe(recordings)
    texts = [transcript.text for transcript in expected]
    assert len(set(texts)) == 3
    assert cli("transcribe", baseline_checkpoint, recordings).out.splitlines() == [
        f"{transcript.id}\t{transcript.text}" for transcript in expected
    ]
    cli("transcribe", baseline_checkpoint, recordings, "-o", tmp_path / "out.jsonl")
    first = read_lines(tmp_path / "out.jsonl")[0]
    assert (first["audio"], first["words"][0]["confidence"]) == (
        str(recordings / "a.wav"),
        expected[0].words[0].confidence,
    )
    cli("transcribe", baseline_checkpoint, recordings, "-o", tmp_path / "out.csv", "--header", "ID,Target")
    assert read_csv(tmp_path / "out.csv") == [
        ["ID", "Target"],
        *map(list, zip(["a", "b", "march/a"], texts, strict=True)),
    ]
    cli("transcribe", baseline_checkpoint, recordings, "-f", "srt", "-o", tmp_path / "subtitles")
    assert (tmp_path / "subtitles" / "march" / "a.srt").read_text("utf-8") == format_srt(expected[2])
    assert cli("transcribe", baseline_checkpoint, recordings / "a.wav", "-f", "vtt").out == format_vtt(expected[0])


def test_csv_output_has_every_id_and_reports_undecodable_file(cli, baseline_checkpoint, recordings, tmp_path):
    (recordings / "-x1.wav").write_text("not audio")
    shutil.copy(recordings / "a.wav", recordings / "=sum(1).wav")
    (recordings / "Test.csv").write_text("ID\nb\n-x1\n=sum(1)\n")
    result = cli(
        "transcribe",
        baseline_checkpoint,
        recordings / "Test.csv",
        "-o",
        tmp_path / "out.csv",
        error="1 of 3 recordings",
    )
    assert "-x1.wav" in result.err
    rows = read_csv(tmp_path / "out.csv")
    assert [(name, bool(text)) for name, text in rows[1:]] == [("b", True), ("-x1", False), ("'=sum(1)", True)]


def test_manifest_input_uses_row_languages_and_matches_eval(cli, run, corpus, tmp_path):
    rows = read_lines(corpus / "test.jsonl")
    transcripts = Recognizer.from_pretrained(run).transcribe(corpus / "test.jsonl")
    assert [(transcript.id, transcript.language) for transcript in transcripts] == [
        (row["audio_filepath"], row["language"]) for row in rows
    ]
    cli("transcribe", run, corpus, "--split", "test", "-o", tmp_path / "out.csv")
    scored = cli("score", corpus, tmp_path / "out.csv", "--json").json()
    assert scored["cer"] == cli("eval", run, corpus, "--json").json()["cer"]
    result = cli("transcribe", run, corpus / "test.jsonl", "-l", "swh", "--json")
    assert {json.loads(line)["language"] for line in result.out.splitlines()} == {"swh"}
    assert "rows in other languages" in result.err


def test_row_id_cannot_escape_the_subtitle_directory(cli, baseline_checkpoint, recordings, tmp_path):
    manifest = write_lines(
        recordings / "m.jsonl", [{"id": "../../x", "audio": "a.wav"}, {"id": "/y", "audio": "a.wav"}]
    )
    cli("transcribe", baseline_checkpoint, manifest, "-f", "vtt", "-o", tmp_path / "out")
    assert sorted(path.relative_to(tmp_path).as_posix() for path in tmp_path.rglob("*.vtt")) == [
        "out/x.vtt",
        "out/y.vtt",
    ]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["-f", "srt"], "its own subtitle file"),
        (["-o", "all.srt"], "its own subtitle file"),
        (["-f", "docx"], "Unknown output format 'docx'"),
        (["-f", "srt", "--json"], "contradict"),
        (["-f", "json", "-o", "x.csv"], "does not match --format json"),
        (["--header", "ID"], "does not name two columns"),
        (["--header", "a,b", "-f", "json"], "applies only to CSV"),
        (["-o", "a.wav"], "one of the inputs"),
        (["a.wav", "-f", "srt", "-o", "out"], "would both be written"),
    ],
)
def test_invalid_options_are_rejected_before_model_loads(cli, recordings, monkeypatch, arguments, message):
    monkeypatch.chdir(recordings)
    cli("transcribe", "no-model", ".", *arguments, error=message)


def test_subtitles_are_short_ordered_and_plain_text():
    words = [Word("<b>&neno", 0.5 * index, 0.5 * index + 0.4) for index in range(30)] + [Word("-->", 3661.0, 3661.04)]
    transcript = Transcript("", None, tuple(words), duration_s=3661.5)
    subtitle_cues = list(build_cues(transcript))
    assert [word for cue in subtitle_cues for word in cue.words] == words
    assert all(a.start_s < a.end_s <= b.start_s for a, b in pairwise(subtitle_cues))
    srt, vtt = format_srt(transcript), format_vtt(transcript)
    assert srt.startswith("1\n00:00:00,000 --> 00:00:03,900\n")
    assert max(map(len, srt.splitlines())) <= 42
    assert vtt.endswith("01:01:01.000 --> 01:01:01.500\n--&gt;\n\n")
    assert "<" not in srt + vtt
