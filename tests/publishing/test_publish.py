import io
import json
import re
import shutil
from contextlib import redirect_stdout

import av
import datasets
import numpy as np
import pyarrow.parquet as pq
import pytest
from helpers import load_speech, read_lines, save_baseline_checkpoint, write_lines
from huggingface_hub import DatasetCard, ModelCard, constants
from huggingface_hub.utils import _http
from markdown_it import MarkdownIt
from mock_hub import TOKEN

from benchmarks.recordings import write_audio
from dondo import Recognizer
from dondo.artifacts.language_model import LanguageModel
from dondo.artifacts.run import Origins
from dondo.audio.decoding import decode_audio
from dondo.data.readers import read_corpus
from dondo.decoding.ngrams import generate_arpa_lines
from dondo.publishing import dataset_staging, staging
from dondo.publishing.card_rendering import list_iso_codes
from dondo.training.context import find_origins

FILES = {
    "README.md",
    "config.json",
    "model.safetensors",
    "processor_config.json",
    "tokenizer_config.json",
    "vocab.json",
}


@pytest.fixture
def run_copy(streaming_run, tmp_path):
    return shutil.copytree(streaming_run, tmp_path / "run", ignore=shutil.ignore_patterns("evaluations"))


@pytest.fixture
def local_hub(hub, tmp_path, monkeypatch):
    """The mock Hub, with this process's client pointed at it."""
    settings = {
        "ENDPOINT": hub.url,
        "HF_HUB_CACHE": str(tmp_path / "cache"),
        "HUGGINGFACE_CO_URL_TEMPLATE": hub.url + "/{repo_id}/resolve/{revision}/{filename}",
        "HF_HUB_OFFLINE": False,
        "HF_HUB_DISABLE_XET": True,
        "HF_TOKEN_PATH": tmp_path / "none",
    }
    for name, value in settings.items():
        monkeypatch.setattr(constants, name, value)
    for name, value in (("HF_ENDPOINT", hub.url), ("HF_HUB_OFFLINE", False)):
        monkeypatch.setattr(datasets.config, name, value)
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    monkeypatch.setattr(_http.time, "sleep", lambda _: None)  # Skips the retry backoff.
    return hub


def list_files(directory):
    return {path.relative_to(directory).as_posix() for path in directory.rglob("*") if path.is_file()}


def run_card_snippets(card_path):
    """Execute the card's Python snippets, and return the lines that they print."""
    with redirect_stdout(io.StringIO()) as stdout:
        for snippet in re.findall(r"```python\n(.*?)```", card_path.read_text("utf-8"), re.S):
            exec(snippet, {})
    return stdout.getvalue().splitlines()


def transcribe_streaming(recognizer, path, language=None):
    stream = recognizer.stream(language)
    stream.accept(decode_audio(path, path).samples)
    return stream.finish().text


def refuse_requests(hub, route, status_code, body):
    """Make `hub` answer the requests whose path contains `route` with an error."""

    class RefusingHandler(hub.RequestHandlerClass):
        def do_POST(self):
            if route not in self.path:
                return super().do_POST()
            self.rfile.read(int(self.headers["Content-Length"]))
            return self.send_reply(status_code, body)

    hub.RequestHandlerClass = RefusingHandler


def test_publish_makes_one_private_commit_whose_card_snippets_agree(cli, local_hub, run_copy, tmp_path, monkeypatch):
    assert cli("publish", run_copy, "org/mine", "--json").json()["url"] == f"{local_hub.url}/org/mine"
    assert (list_files(local_hub.root / "mine"), local_hub.private, local_hub.commit_count) == (FILES, {"mine"}, 1)
    audio = write_audio(tmp_path / "speech.wav", load_speech(4.015))
    monkeypatch.chdir(tmp_path)
    lines = run_card_snippets(card_path := local_hub.root / "mine" / "README.md")
    assert "model.safetensors" in local_hub.fetched
    recognizer = Recognizer.from_pretrained(run_copy)
    expected = recognizer.transcribe(audio, "swh").text
    assert lines == [expected, transcribe_streaming(recognizer, audio, "swh"), expected]
    assert expected != recognizer.transcribe(audio).text  # The prefix has an effect.
    for fragment in (
        "frame every 40 ms",
        "after every 320 ms of audio, and that of the last 320 ms may still be revised.",
        "has not been recorded",
        "pip install .\n",
    ):
        assert fragment in card_path.read_text("utf-8")


def test_card_of_a_model_without_adapter_has_20_ms_frames_and_working_snippets(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save_baseline_checkpoint(checkpoint := tmp_path / "checkpoint", add_adapter=False)
    cli("publish", checkpoint, "org/mine", "--dry-run", "-o", "org/mine", "--dondo-url", "https://git.test/a/b@v1")
    audio = write_audio(tmp_path / "speech.wav", load_speech(2.015))
    recognizer, card_path = Recognizer.from_pretrained(checkpoint), tmp_path / "org" / "mine" / "README.md"
    assert (expected := recognizer.transcribe(audio).text)
    assert run_card_snippets(card_path) == [expected, transcribe_streaming(recognizer, audio), expected]
    for fragment in ("frame every 20 ms", "last 960 ms may still", 'pip install "git+https://git.test/a/b@v1"'):
        assert fragment in card_path.read_text("utf-8")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (("--license", "apache2"), "Did you mean 'apache-2.0'?"),
        (("--license", "cc-by-4", "--dry-run"), "Did you mean 'cc-by-4.0'?"),
        (("--dondo-url", "https://user:secret@git.test/a/b"), "without credentials"),
        (("--include-column", "age"), "applies to a prepared corpus"),
    ],
)
def test_invalid_option_fails_before_a_repository_is_created(cli, local_hub, streaming_run, options, message):
    cli("publish", streaming_run, "org/mine", *options, error=message)
    assert not local_hub.root.exists()


@pytest.mark.parametrize(
    ("route", "status_code", "body", "message", "is_created"),
    [
        ("validate-yaml", 400, {"errors": [{"message": "a is bad"}, {"message": "b too"}]}, "a is bad b too", False),
        ("validate-yaml", 400, b'"license" must be one of', '("license" must be one of), so nothing', False),
        ("repos/create", 403, {"error": f"No rights for {TOKEN}"}, "(403): No rights for ***.", False),
        ("/commit/", 403, {"error": "Storage limit reached"}, "(403): Storage limit reached.", True),
    ],
)
def test_refusal_reports_the_reason_of_the_hub(
    cli, local_hub, baseline_checkpoint, tmp_path, route, status_code, body, message, is_created
):
    refuse_requests(local_hub, route, status_code, body)
    result = cli("publish", baseline_checkpoint, "org/mine", "-o", tmp_path / "out", error=message)
    assert "same command again" not in result.err
    assert (local_hub.root.exists(), local_hub.commit_count, (tmp_path / "out").exists()) == (is_created, 0, False)


def test_card_metadata_has_only_iso_language_codes():
    assert list_iso_codes(["atw", "twi", "lxn", "en", "lug", "dnj", "xx", "sheng", "und"]) == [
        *("dnj", "en", "lug", "twi", "xon")
    ]


def test_card_lists_the_licences_of_hub_data(cli, local_hub, run_copy, tmp_path):
    for name, licence in (("restricted", "cc-by-nc-4.0"), ("mixed", "[cc-by-sa-4.0, cc-by-4.0]")):
        (local_hub.root / name).mkdir(parents=True)
        (local_hub.root / name / "README.md").write_text(f"---\nlicense: {licence}\n---\n")
    record = json.loads((run_copy / "run.json").read_text("utf-8"))
    record["origins"] |= {"data": ["org/restricted:swh", "org/deleted"], "noise": ["org/mixed"]}
    (run_copy / "run.json").write_text(json.dumps(record))
    result = cli("publish", run_copy, "org/mine", "--dry-run", "-o", tmp_path / "out", "--license", "CC BY 4.0")
    assert (
        "- org/restricted:swh: cc-by-nc-4.0\n- org/deleted: see its card for the licence\n"
        "- org/mixed, as noise: cc-by-sa-4.0, cc-by-4.0\n"
    ) in (tmp_path / "out" / "README.md").read_text("utf-8")
    assert "org/restricted:swh has a non-commercial licence, but --license (cc-by-4.0)" in result.err
    assert "share-alike" not in result.err


def test_card_marks_a_local_base_and_the_languages_inherited_from_it(cli, run_copy, tmp_path):
    def render_card(name):
        cli("publish", run_copy, "org/mine", "--dry-run", "-o", tmp_path / name)
        return (tmp_path / name / "README.md").read_text("utf-8")

    card = render_card("all")
    assert "from a local checkpoint, whose own training is not listed" in card
    assert 'language="swh"' in card
    assert "Inherited" not in card
    record = json.loads((run_copy / "run.json").read_text("utf-8"))
    del record["data"][0]["train"]["languages"]["swh"]
    (run_copy / "run.json").write_text(json.dumps(record))
    card = render_card("inherited")
    assert "since this run had no data in them: Swahili.\n" in card
    assert 'language="swh"' not in card


def test_invalid_or_missing_token_fails_before_staging(cli, local_hub, run_copy, monkeypatch):
    monkeypatch.setattr(staging, "stage_repository", None)
    monkeypatch.setenv("HF_TOKEN", "hf_wrong")
    assert "hf_wrong" not in cli("publish", run_copy, "org/mine", error="rejected the token (401)").err
    monkeypatch.delenv("HF_TOKEN")
    cli("publish", run_copy, "org/mine", error="needs a Hub token")
    assert not local_hub.root.exists()


def test_interrupted_upload_commits_nothing_and_can_be_retried(cli, local_hub, run_copy):
    local_hub.interrupt_uploads = True
    cli("publish", run_copy, "org/mine", "--public", error="did not finish")
    assert (list_files(local_hub.root / "mine"), local_hub.private) == (set(), {"mine"})
    local_hub.interrupt_uploads = False
    cli("publish", run_copy, "org/mine", "--public")
    assert (list_files(local_hub.root / "mine"), local_hub.private) == (FILES, set())
    cli("publish", run_copy, "org/mine", error="exists and is public")


def test_language_model_is_opt_in_and_stale_one_is_deleted(cli, local_hub, run_copy):
    cli("publish", run_copy, "org/mine", "--lm", error="No language model is stored")
    LanguageModel(run_copy / "model" / "lm-swh.arpa", "swh").write(generate_arpa_lines(["ba ka"], 2))
    cli("publish", run_copy, "org/mine", "--lm")
    assert list_files(local_hub.root / "mine") == FILES | {"lm-swh.arpa"}
    (local_hub.root / "mine" / "LICENSE").touch()
    cli("publish", run_copy, "org/mine")
    assert list_files(local_hub.root / "mine") == FILES | {"LICENSE"}


def test_nothing_private_is_staged(cli, run_copy, corpus, tmp_path):
    for name, key in (("config.json", "_name_or_path"), ("tokenizer_config.json", "token")):
        path = run_copy / "model" / name
        path.write_text(json.dumps(json.loads(path.read_text("utf-8")) | {key: f"{tmp_path}/{TOKEN}"}))
    (run_copy / "model" / "optimizer.pt").touch()
    cli("eval", run_copy, corpus)
    cli("publish", run_copy, "org/mine", "--dry-run", "-o", tmp_path / "out")
    assert list_files(tmp_path / "out") == FILES
    content = b"".join(path.read_bytes() for path in (tmp_path / "out").iterdir()).decode("latin-1").lower()
    rows = [row for split in ("train", "dev", "test") for row in read_lines(corpus / f"{split}.jsonl")]
    secrets = {TOKEN, "pytest-", *(row[key].lower() for row in rows for key in ("text", "speaker", "audio_filepath"))}
    assert [secret for secret in secrets if secret in content] == []


def test_card_reports_latest_scores_and_their_limits(cli, run_copy, corpus, tmp_path):
    def render_card(name, *options):
        cli("publish", run_copy, "org/mine", "--dry-run", "-o", tmp_path / name, *options)
        return ModelCard.load(tmp_path / name / "README.md")

    assert "No evaluation is on record" in render_card("before").text
    scores = cli("eval", run_copy, corpus, "--chunk-ms", 1120, "--json").json()
    cli("eval", run_copy, corpus, "--hotwords", "kimu", "--hotword-weight", 99)
    cli("eval", run_copy, corpus, "--split", "dev")
    markup = "<img src=x> | [a](http://x)\n# *b* {{ 1 }}"
    card = render_card("after", "--license", "Apache-2.0", "--credit", markup, "--domain", markup)
    assert (card.data.language, card.data.license, card.data.base_model) == (["swh", "tsn"], "apache-2.0", None)
    metric_values = {
        (result.dataset_config, result.metric_name): result.metric_value for result in card.data.eval_results
    }
    assert len(metric_values) == 8
    assert metric_values["swh", "CER (offline)"] == round(scores["languages"]["swh"]["cer"], 2)
    assert metric_values["tsn", "WER (streamed at 1120 ms with 320 ms of look-ahead)"] == round(
        scores["streaming"][0]["languages"]["tsn"]["wer"], 2
    )
    low, high = scores["languages"]["swh"]["intervals"]["cer"]
    for fragment in (
        f"({low:.1f}-{high:.1f})",
        "test rows at least 2 times",
        "Same-speaker scores:** 100%",
        "| stream | 1e-05 | 3 |",
        "chunk_ms=1120, look_ahead_ms=320",
    ):
        assert fragment in card.text
    html = MarkdownIt("commonmark").render(card.text)
    assert html.count("&lt;img src=x&gt; | [a](http://x) # *b* {{ 1 }}") == 2


def test_only_hub_ids_are_named_as_origins(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mine" / "corpus").mkdir(parents=True)
    (tmp_path / "prepared").mkdir()
    (tmp_path / "prepared" / "prepared.json").write_text(
        '{"format": 1, "finished": true, "settings": {"sources": ["Anv-ke/kikuyu"]}}'
    )
    origins = find_origins("mine/corpus", ["google/fleurs:ha_ng", "prepared"], ["mine/corpus", "org/noise"])
    assert origins == Origins(data=["Anv-ke/kikuyu", "google/fleurs:ha_ng"], noise=["org/noise"], has_local_data=False)
    assert find_origins("org/base", ["mine/corpus"], []) == Origins(base="org/base")


def test_staged_model_that_fails_parity_is_not_published(cli, local_hub, run_copy, monkeypatch):
    def change_activation(settings):
        return settings | {"hidden_act": "relu"} if "hidden_act" in settings else settings

    monkeypatch.setattr(staging, "_remove_private_keys", change_activation)
    cli("publish", run_copy, "org/mine", error="Nothing was published")
    assert not local_hub.root.exists()


def test_a_released_checkpoint_keeps_its_prefix_under_a_new_name(cli, baseline_checkpoint, tmp_path):
    source = shutil.copytree(baseline_checkpoint, tmp_path / "w2v-bert-kri-men-tem-en")
    cli("publish", source, "org/mine", "--dry-run", "-o", tmp_path / "out")
    assert Recognizer.from_pretrained(tmp_path / "out").languages == ["en", "kri", "men", "tem"]
    assert "language must be specified" in (tmp_path / "out" / "README.md").read_text("utf-8")
    cli("publish", source, "mine", "--dry-run", error="OWNER/NAME")


@pytest.fixture
def prepared_corpus(cli, own_corpus, train_rows, tmp_path):
    """It has private ids, speakers and columns, two pseudo-labels, and a row that is a segment of a tagged file."""
    with av.open(str(own_corpus / "Wanjiru.wav"), "w") as container:
        container.metadata["artist"] = "Wanjiru"
        stream = container.add_stream("pcm_s16le", rate=16_000, layout="mono")
        frame = av.AudioFrame.from_ndarray(load_speech(9)[None, ::-1].copy(), format="flt", layout="mono")
        frame.sample_rate = 16_000
        container.mux([*stream.encode(frame), *stream.encode(None)])
    train_rows[0] |= {"audio_filepath": "Wanjiru.wav", "offset": 2, "duration": 4, "speaker": "Wanjiru"}
    for index, row in enumerate(train_rows):
        row |= {"id": f"Wanjiru-{index}", "phone": "Wanjiru's", "age": 30 if index else "unknown"}
        row |= {"text_origin": "model"} if index in (1, 2) else {}
    write_lines(own_corpus / "train.jsonl", train_rows)
    cli("prepare", own_corpus, "-o", tmp_path / "prepared", "--workers", 1)
    return tmp_path / "prepared"


def test_published_corpus_loads_with_the_same_rows(cli, local_hub, prepared_corpus, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(dataset_staging, "MEAN_SHARD_DURATION_S", 10)
        cli("publish", prepared_corpus, "org/speech", "--workers", 1)
    shard_count = len(list_files(local_hub.root / "speech"))
    monkeypatch.setattr(dataset_staging, "MEAN_SHARD_DURATION_S", 20)
    cli("publish", prepared_corpus, "org/speech", "--workers", 2, "--license", "cc-by-4.0")
    assert 4 < len(list_files(local_hub.root / "speech")) < shard_count  # The first upload's shards are deleted.
    assert (local_hub.private, local_hub.commit_count) == ({"speech"}, 2)

    expected, actual = read_corpus([prepared_corpus]), read_corpus(["org/speech"])
    assert len(actual) == 35
    for expected_row, row in zip(expected, actual, strict=True):
        for name in ("text", "language", "split", "duration_s", "is_pseudo_labeled"):
            assert getattr(row, name) == getattr(expected_row, name)
        np.testing.assert_array_equal(row.decode().samples, expected_row.decode().samples)
    speaker_pairs = {(original.speaker, row.speaker) for original, row in zip(expected, actual, strict=True)}
    assert len(speaker_pairs) == len(dict(speaker_pairs)) == len({row.speaker for row in actual})

    splits = datasets.load_dataset("org/speech")
    assert list(splits) == ["train", "validation", "test"]
    assert [text for split in splits.values() for text in split["text"]] == [row.text for row in expected]
    assert splits["train"].features["audio"] == datasets.Audio(16_000)
    assert splits["train"]["text_origin"][:4] == [None, "model", "model", None]
    card = DatasetCard.load(local_hub.root / "speech" / "README.md")
    assert (card.data.language, card.data.license) == (["swh", "tsn"], "cc-by-4.0")
    assert "2 rows have model-written text" in card.text


def test_staged_corpus_has_no_private_values_and_only_requested_columns(cli, prepared_corpus, tmp_path):
    options = ("--dry-run", "--workers", 1, "--include-column", "age")
    cli("publish", prepared_corpus, "org/speech", "-o", tmp_path / "out", *options)
    records = [record for path in (tmp_path / "out").rglob("*.parquet") for record in pq.read_table(path).to_pylist()]
    assert set(records[0]) == {"id", "audio", "duration", "text", "language", "speaker", "text_origin", "age"}
    assert {record["age"] for record in records} == {"30", "unknown", None}
    content = repr(records) + (tmp_path / "out" / "README.md").read_text("utf-8")
    secrets = {"Wanjiru", str(tmp_path), ".wav", *(row.speaker for row in read_corpus([prepared_corpus]))}
    assert [secret for secret in secrets if secret in content] == []


def test_corpus_that_cannot_be_staged_creates_no_repository(cli, local_hub, prepared_corpus, own_corpus, monkeypatch):
    command = ("publish", prepared_corpus, "org/speech", "--workers", 1)
    cli("publish", own_corpus, "org/speech", error="output directory of `dondo prepare`")
    cli(*command, "--lm", error="is a corpus")
    cli(*command, "--include-column", "Age", error="Did you mean 'age'?")
    (own_corpus / "Wanjiru.wav").unlink()
    cli(*command, error="Wanjiru.wav does not exist")
    monkeypatch.setattr(dataset_staging, "FLAC_BYTES_PER_S", 10**18)
    cli(*command, error="Stage it on another disk")
    record = json.loads((prepared_corpus / "prepared.json").read_text("utf-8"))
    record["settings"]["sources"] = ["org/speech:swh"]
    (prepared_corpus / "prepared.json").write_text(json.dumps(record))
    cli(*command, error="which it would replace")
    assert not local_hub.root.exists()


def test_card_reports_the_recorded_word_delay(cli, run_copy, corpus, tmp_path):
    (scores,) = cli("eval", run_copy, corpus, "--chunk-ms", 1120, "--language", "swh", "--json").json()["streaming"]
    (path,) = (run_copy / "evaluations").iterdir()
    record = json.loads(path.read_text("utf-8"))
    assert record["streaming"][0]["word_delay_ms"] == scores["word_delay_ms"]
    record["streaming"][0]["word_delay_ms"] = {"p50": 610, "p90": 1080}  # The random model may match no word.
    path.write_text(json.dumps(record))
    cli("publish", run_copy, "org/mine", "--dry-run", "-o", tmp_path / "out")
    assert "median of 610 ms and a 90th percentile of 1080 ms" in (tmp_path / "out" / "README.md").read_text("utf-8")
