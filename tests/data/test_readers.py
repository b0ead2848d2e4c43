import base64

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from helpers import write_lines

from benchmarks.layout_writers import LAYOUTS
from benchmarks.layouts import inject_edge_case_texts, round_trip_rows, summarize_rows
from dondo.data.readers import ReadOptions, read_corpus, select_split
from dondo.errors import DondoError


@pytest.fixture
def read_manifest_content(tmp_path):
    def write_and_read(name, content, **options):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_corpus([tmp_path / name], ReadOptions(**options))

    return write_and_read


@pytest.mark.parametrize("layout", LAYOUTS, ids=lambda layout: layout.__name__)
def test_every_layout_gives_the_same_rows(corpus, tmp_path, layout):
    rows = inject_edge_case_texts(read_corpus([corpus]))
    actual = round_trip_rows(rows, layout, tmp_path / "corpus [1]")
    assert summarize_rows(actual, layout) == summarize_rows(rows, layout)
    assert len({row.id for row in actual}) == len(rows) == 35
    assert len(actual[0].decode().samples) > 16_000


@pytest.mark.parametrize(
    ("name", "content"),
    [
        (
            "m.jsonl",
            '\ufeffMy corpus\r\n\r\n{"Audio": "a.wav", "TEXT": "null", "offset": "1.5", "duration": 2}\r\n\r\n',
        ),
        ("m.json", '[\n {\n  "audio": {"path": "a.wav"}, "text": "null",\n  "start": 1.5, "end": 3.5\n }\n]'),
        ("m.csv", "sep=;\naudio;text;offset;duration;\na.wav;null;1,5;2;\naudio;text;offset;duration;\n"),
        ("m.txt", "Offset (s)|Duration (s)|path|sentence\r1.5|2|a.wav|null\r"),
        ("m.csv", ',audio, text, offset, duration\n0,a.wav, "null", 1.5, 2\n'),
    ],
)
def test_irregular_table_formats_are_parsed(read_manifest_content, tmp_path, name, content):
    (tmp_path / "a.wav").touch()
    [row] = read_manifest_content(name, content)
    assert (row.audio, row.text, row.offset_s, row.duration_s) == (str(tmp_path / "a.wav"), "null", 1.5, 2)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("m.csv", "audio,text,sentence\na.wav,x,y", "'text' or 'sentence'. Name it with --column text=NAME"),
        ("m.csv", "audio,translatedText\na.wav,x", "no transcript column"),
        ("m.csv", "a.wav,habari\nb.wav,nzuri", "no header row"),
        ("m.csv", "audio,text,text\na.wav,x,y", "two columns named 'text'"),
        ("m.csv", 'audio,text\na.wav,"open\nb.wav,closed"\n', "line 2: a quotation mark"),
        ("m.csv", "audio,text,offset\na.wav,x,0:12", "line 2: the offset '0:12'"),
        ("m.csv", "audio,text\na.wav,café".encode("cp1252"), "not UTF-8"),
        ("m.csv", "audio,text\n", "has no rows"),
        ("m.jsonl", '{"audio": "a.wav", "text": "x"}\n{"audio": "b.w', "line 2 is not valid JSON"),
        ("m.jsonl", '{"audio": "a.wav", "text": "x"}\n\nb.wav y\n', "line 3 is not a JSON object"),
        ("m.xlsx", "audio,text", "as a workbook"),
        ("m.parquet", "audio,text", "Cannot read"),
        ("m.wav", "RIFF", "is a recording"),
    ],
)
def test_ambiguous_or_invalid_file_raises_descriptive_error(read_manifest_content, name, content, message):
    with pytest.raises(DondoError, match=message):
        read_manifest_content(name, content)


def test_read_options_override_columns_and_language(read_manifest_content):
    [row] = read_manifest_content(
        "m.csv", "clip,text,said\na.wav,x,y", columns={"audio": "Clip", "text": "said"}, languages=["Lusoga"]
    )
    assert (row.id, row.text, row.language, row.metadata) == ("a.wav", "y", "lusoga", {"text": "x"})


def test_unquoted_delimiter_does_not_truncate_transcript(read_manifest_content):
    rows = read_manifest_content("m.csv", 'audio,text\na.wav,ndiyo, kesho\nb.wav,"mbili,\nmistari"\n')
    assert (rows[0].audio.kind, rows[1].text) == ("malformed_row", "mbili,\nmistari")


def test_unmatched_quotes_in_tsv_do_not_merge_rows(read_manifest_content):
    assert [row.text for row in read_manifest_content("m.tsv", 'path\ttext\na.wav\t"open\nb.wav\tclosed"\n')] == [
        '"open',
        'closed"',
    ]


def test_missing_file_does_not_resolve_to_same_named_file(read_manifest_content, tmp_path):
    for name in ("one/a.wav", "two/b.wav", "a.wav", "b.wav"):
        write_lines(tmp_path / name, [])
    rows = read_manifest_content("m.csv", "audio,text\nD:\\x\\one\\a.wav,x\nD:\\x\\one\\b.wav,y\nD:\\x\\two\\b.wav,z")
    assert rows[1].audio == str(tmp_path / "one" / "b.wav")
    assert read_manifest_content("m.csv", "id,text\na,x")[0].audio.kind == "ambiguous_audio"


def test_kaldi_segments_are_read_and_commands_are_not_run(cli, corpus, tmp_path):
    marker_file = tmp_path / "ran"
    (tmp_path / "wav.scp").write_text(f"good {corpus / 'audio/dev-0.wav'}\nbad touch {marker_file} |\n")
    (tmp_path / "segments").write_text("a good 0.5 1.75\nb bad 0 1\n")
    (tmp_path / "text").write_text("a habari yako\nb nzuri\nc peke yake\n")
    assert len(read_corpus([tmp_path])[0].decode().samples) == 20_000
    assert cli("audit", tmp_path, "--json").json()["dropped"] == {"malformed_row": 1, "command_entry": 1}
    assert not marker_file.exists()


def test_manifest_ids_resolve_to_parquet_audio(read_manifest_content, corpus, tmp_path):
    content = (corpus / "audio" / "dev-0.wav").read_bytes()
    pq.write_table(pa.table({"id": ["x1"], "audio": [base64.b64encode(content).decode()]}), tmp_path / "a.parquet")
    assert read_manifest_content("Train.csv", "id,transcription\nx1,habari")[0].audio.read() == content


def test_select_split_applies_only_to_multi_split_sources(corpus):
    assert len(select_split(read_corpus([corpus]), "validation", corpus)) == 5
    assert len(select_split(read_corpus([corpus / "dev.jsonl"]), "test", corpus)) == 5
    with pytest.raises(DondoError, match="no extra split"):
        select_split(read_corpus([corpus]), "extra", corpus)


def test_two_candidate_manifests_raise(own_corpus):
    (own_corpus / "train_old.csv").write_text("audio,text\n")
    with pytest.raises(DondoError, match="could be the manifest"):
        read_corpus([own_corpus])


def test_train_and_eval_accept_parquet(cli, recipe, corpus, tmp_path):
    round_trip_rows(read_corpus([corpus]), LAYOUTS[-3], tmp_path / "data")
    cli("train", recipe, f"data.train={tmp_path / 'data'}", f"output={tmp_path / 'run'}")
    scores = [cli("eval", tmp_path / "run", data, "--json").json() for data in (tmp_path / "data", corpus)]
    assert scores[0] == scores[1]
