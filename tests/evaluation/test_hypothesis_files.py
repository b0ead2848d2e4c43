"""`score` reads every format that `transcribe` writes, and never mistakes a reference or a key for a hypothesis."""

import tempfile
from pathlib import Path

import pytest
from helpers import write_lines
from hypothesis import given, settings
from hypothesis import strategies as st

from dondo import Transcript, Word
from dondo.cli.transcripts import TranscriptWriter
from dondo.data.readers import read_corpus
from dondo.data.utterance import Utterance
from dondo.evaluation.hypotheses import score_hypotheses
from dondo.text.policy import load_policy

REFERENCES = {"a": "mvua inanyesha leo", "b": "watoto wanacheza mpira", "c": "soko limefungwa jioni"}
HYPOTHESES = {name: text.rpartition(" ")[0] + " kosa" for name, text in REFERENCES.items()}
OUTPUTS = [  # The format, the file name and the header.
    *[("text", name, None) for name in ("out.txt", "out.tsv", "out")],
    *[(output_format, name, None) for output_format in ("json", "csv") for name in (f"out.{output_format}", "out.txt")],
    *[("csv", "out.csv", header) for header in ("ID,Target", "clip,words")],
    *[(output_format, "subtitles", None) for output_format in ("srt", "vtt")],
]
ID_PREFIXES = st.sampled_from(["", "=", "-a b", "@", "+1 ", "dir/", "x,", '"', "é ", "a:b", "'", "\u200d", "1."])
TEXTS = st.lists(st.sampled_from(["moja", "ng'ombe", "mũndũ", "text", "id", "12", "a-b"]), max_size=30).map(" ".join)


@pytest.fixture
def score(cli, tmp_path):
    manifest = write_lines(
        tmp_path / "test.jsonl", [{"audio": f"clips/{key}.wav", "text": text} for key, text in REFERENCES.items()]
    )

    def run_score(name, header, line, error=None):
        lines = [line.format(key=key, ref=REFERENCES[key], hyp=HYPOTHESES[key]) for key in REFERENCES]
        (tmp_path / name).write_text("\n".join([header, *lines] if header else lines))
        result = cli("score", manifest, tmp_path / name, "--json", error=error)
        return None if error else round(result.json()["wer"], 2)

    return run_score


@pytest.mark.parametrize(
    ("name", "header", "line"),
    [
        ("h.csv", "audio,text,pred", "{key},{ref},{hyp}"),
        ("h.csv", "audio,target,transcription", "{key},{ref},{hyp}"),
        ("h.csv", "audio,target,transcription", "{key},{hyp},{ref}"),
        ("h.csv", "id,reference,text,system", "{key},{ref},{hyp},whisper large"),
        ("h.txt", None, "{key} {hyp}"),
        ("h.txt", None, "clips/{key}.wav\t{hyp}"),
        ("h.trn", None, "{hyp} ({key})"),
        ("h.txt", None, "{hyp}"),
    ],
)
def test_hypothesis_column_or_line_format_is_detected(score, name, header, line):
    assert score(name, header, line) == 33.33


@pytest.mark.parametrize(
    ("name", "header", "line", "error"),
    [
        ("h.csv", "audio,text,whisper", "{key},{ref},{hyp}", "'text', 'whisper'"),
        ("h.csv", "audio,text,whisper", "{key},{ref},all of it wrong", "'text', 'whisper'"),
        ("h.csv", "audio,text,transcription", "{key},{hyp},{hyp} too", "'text', 'transcription'"),
        ("h.csv", "audio,reference", "{key},{ref}", "no hypothesis column"),
        ("h.csv", "id,hypothesis,note", "{key},kweli, {hyp}", "unquoted separator"),
        ("h.txt", None, "utt_{key} {hyp}", "'utt_a' matches no row"),
    ],
)
def test_ambiguous_file_is_rejected(score, name, header, line, error):
    score(name, header, line, error)


def test_first_word_that_equals_a_row_name_is_rejected(cli, tmp_path):
    manifest = write_lines(
        tmp_path / "test.jsonl", [{"audio": f"{word}.wav", "text": word} for word in ("moja", "mbili")]
    )
    (tmp_path / "h.txt").write_text("moja\nmbili\n")
    cli("score", manifest, tmp_path / "h.txt", error="both a row's name and the first word")


def test_row_over_the_length_limit_is_rejected_before_alignment(cli, tmp_path, monkeypatch):
    monkeypatch.setattr("dondo.evaluation.report.count_errors", lambda *_: pytest.fail("the row was aligned"))
    manifest = write_lines(tmp_path / "test.jsonl", [{"id": "a", "text": "neno moja " * 45_000}])
    cli("score", manifest, write_lines(tmp_path / "h.jsonl", [{"id": "a", "text": "neno"}]), error="limit for scoring")


@pytest.mark.parametrize(("output_format", "name", "header"), OUTPUTS)
@settings(max_examples=25)
@given(st.lists(st.tuples(ID_PREFIXES, TEXTS), min_size=1, max_size=5), st.booleans(), st.randoms())
def test_transcribe_output_round_trips_through_score(output_format, name, header, cases, from_files, random):
    with tempfile.TemporaryDirectory() as directory:
        records = [
            {"id": f"{prefix}u{index}", "audio": f"speaker{index % 2}/u{index // 2}.wav", "text": "moja"}
            for index, (prefix, _) in enumerate(cases)
        ]
        corpus = read_corpus([write_lines(Path(directory, "test.jsonl"), records)])
        paths = [f"{directory}/{record['audio']}" for record in records]
        corpus = [Utterance(row.id, path, row.text, source=row.source) for row, path in zip(corpus, paths, strict=True)]
        order = random.sample(range(len(cases)), len(cases))
        rows = [Utterance(paths[index], paths[index]) if from_files else corpus[index] for index in order]
        words = [
            [Word(word, start_s, start_s + 0.5) for start_s, word in enumerate(cases[index][1].split())]
            for index in order
        ]
        transcripts = [
            Transcript(" ".join(word.text for word in row_words), None, tuple(row_words), id=row.id)
            for row_words, row in zip(words, rows, strict=True)
        ]
        output = Path(directory, name)
        TranscriptWriter(rows, output_format, output, header, is_batch=True, other_inputs=(), overwrite=False).write(
            transcripts
        )
        scored = score_hypotheses(corpus, [], output, load_policy())
    assert [(row.hypothesis, row.problem) for row in scored] == [(text, None) for _, text in cases]
