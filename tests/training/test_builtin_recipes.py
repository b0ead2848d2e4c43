"""Every built-in recipe except the Kenyan ones, on a tiny model and synthetic data."""

import shutil
import tomllib
from pathlib import Path

import pytest
from helpers import ROOT, generate_noise, read_lines, read_record, write_lines
from stage_recording import assert_stages_follow_recipe, record_stages

from benchmarks.recordings import write_audio
from dondo.artifacts.checkpoint import ModelInfo
from dondo.artifacts.released import MONOLINGUAL_SUFFIXES, REGIONAL_SUFFIXES
from dondo.data import index
from dondo.text.languages import DONDO_IDS, resolve_language_code
from dondo.training.data import corpus as training_corpus
from dondo.training.recipe.builtin import list_builtin_files
from dondo.training.recipe.schema import Recipe, load_recipe

FAMILY = [name for name in list_builtin_files() if name.startswith("family/") and name != "family/base"]
KENYAN = {"kenya", "kikuyu", "dholuo", "kalenjin", "fleurs"}
STANDALONE = [name for name in list_builtin_files() if "/" not in name and name not in KENYAN]
CPU_LEARNING_RATES = {"head": 5e-4, "main": 5e-5, "anneal": 5e-6, "polish": 5e-7}
LEARNING_RATES = {
    "cpu": {"head": 4e-3, "main": 1e-4},
    "cpu-self-training": {"first": 1e-4, "second": 1e-4},
    "five-languages-cpu": CPU_LEARNING_RATES,
    "swahili-cpu": CPU_LEARNING_RATES,
    "swahili-noise-cpu": {"main": 1e-4},
    "swahili-quick-cpu": {"head": 5e-4, "main": 1e-4},
    "swahili-streaming-cpu": {"main": 1e-4},
    "t4": {"head": 2e-4, "main": 3e-4, "anneal": 3e-5},
}
# With these, and one row per language, consecutive steps compute the loss of the same inputs.
NO_RANDOMNESS = (
    "model.dropout=0",
    "model.unprefixed_share=0",
    "data.balance=0",
    "augment.tempo=[1, 1]",
    "augment.synthetic_noise_share=0",
    "spec_augment.time_share=0",
    "spec_augment.frequency_bins=0",
)


def write_corpus(corpus, directory, codes, first_row=0):
    """Write train and dev manifests with one row of `corpus` for each language code."""
    rows = read_lines(corpus / "train.jsonl")
    for offset, split in enumerate(("train", "dev"), first_row):
        selected = [(code, rows[offset + 2 * position]) for position, code in enumerate(codes)]
        lines = [
            row | {"language": code, "audio_filepath": str(corpus / row["audio_filepath"])} for code, row in selected
        ]
        write_lines(directory / f"{split}.jsonl", lines)
    return directory


def train_shortened(cli, monkeypatch, name, *overrides):
    """Train for two steps in the first stage and one in each other. Return the recipe and the stage traces."""
    stage_count = len(load_recipe(Path(name), overrides).stages)
    steps = [f"stages.{position}.steps={1 if position else 2}" for position in range(stage_count)]
    overrides = [*overrides, *NO_RANDOMNESS, "precision=fp32", *steps]
    traces = record_stages(monkeypatch)
    cli("train", name, *overrides)
    recipe = load_recipe(Path(name), overrides)
    assert_stages_follow_recipe(traces, recipe, read_record(Path(recipe.output)))
    return recipe, traces


def test_family_recipes_match_the_released_checkpoints():
    released = {frozenset(suffix.replace("-", "_").split("_")) for suffix in MONOLINGUAL_SUFFIXES + REGIONAL_SUFFIXES}
    assert {frozenset(Recipe.load(name).data.languages) for name in FAMILY} == released
    assert len(FAMILY) == 26


@pytest.mark.parametrize("name", FAMILY)
def test_family_recipe_trains_on_its_sources_with_dondo_language_ids(cli, base, corpus, tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    data = Recipe.load(name).data
    for position, source in enumerate(data.train):  # Each Hub id becomes a directory, in the language that it names.
        code = resolve_language_code(source.replace(":", "/").rpartition("/")[2].partition("_")[0])
        write_corpus(corpus, tmp_path / source, [code], first_row=2 * position)
    recipe, traces = train_shortened(cli, monkeypatch, name, f"model.base={base}", "model.layers=1")
    learning_rates = {stage.name: stage.learning_rate for stage in recipe.stages}
    third_step = {"polish": 5e-7} if name == "family/kenya-zimbabwe" else {}
    assert learning_rates == {"head": 5e-4, "main": 5e-5, "anneal": 5e-6} | third_step
    assert traces[0].losses[1] < traces[0].losses[0]
    run = Path("runs", name.removeprefix("family/"))
    assert sum(part["rows"] for part in read_record(run)["data"][0]["train"]["languages"].values()) == len(data.train)
    assert read_record(run)["stages"][-1]["evaluations"][-1]["languages"].keys() == set(data.languages)
    info = ModelInfo.from_directory(run / "model")
    assert info.languages == {code: DONDO_IDS[code] for code in data.languages}
    assert info.prefix_frames == (len(data.languages) > 1)


@pytest.mark.parametrize("name", STANDALONE)
def test_standalone_recipe_settings_take_effect(
    cli, baseline_checkpoint, corpus, unlabeled_pool, tmp_path, monkeypatch, name
):
    pool = [f"data.unlabeled={unlabeled_pool}"] if name == "cpu-self-training" else []
    codes = load_recipe(Path(name), ["data.train=a", *pool]).data.languages or ["swh"]
    run, data = tmp_path / "run", write_corpus(corpus, tmp_path / "data", codes)
    overrides = [f"data.train={data}", f"output={run}", f"model.base={baseline_checkpoint}", "model.layers=2"]
    overrides += ["model.frozen_layers=1", *pool]
    if uses_noise := name == "swahili-noise-cpu":
        overrides.append(f"augment.noise={write_audio(tmp_path / 'noise.wav', generate_noise(80_000))}")
    recipe, traces = train_shortened(cli, monkeypatch, name, *overrides)
    assert {stage.name: stage.learning_rate for stage in recipe.stages} == LEARNING_RATES[name]

    info, evaluation = ModelInfo.from_directory(run / "model"), read_record(run)["stages"][-1]["evaluations"][-1]
    assert evaluation["languages"].keys() == info.languages.keys() == set(codes)
    assert len(set(info.languages.values())) == len(codes)
    assert info.prefix_frames == (name == "five-languages-cpu")
    assert evaluation["distorted"].keys() == (set(codes) if uses_noise else set())
    if is_streaming := name == "swahili-streaming-cpu":
        assert (info.streaming.chunk_ms, info.streaming.left_context_ms) == ((80, 160, 320, 560, 1120), 4480)
        assert evaluation["streaming"].keys() == {"320"}
    else:
        assert (info.streaming, evaluation["streaming"]) == (None, {})
    encoder_parameters = [key for key in traces[-1].learning_rates if ".encoder." in key]
    if uses_lora := name == "t4":  # Matrices A and B for 4 attention and 4 feed-forward projections in one layer.
        assert [".lora_" in key for key in encoder_parameters] == [True] * 16
    else:
        assert not any(".lora_" in key for key in encoder_parameters)
    if not (uses_noise or is_streaming or uses_lora or pool):  # Those sample noise, a chunk size, a speed or masks.
        assert traces[0].losses[1] < traces[0].losses[0]


def test_built_in_names_are_listed_suggested_and_extendable(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert "DONDO's Hausa model." in cli("recipes").out
    cli("train", "family/hausa", error="Did you mean 'family/hau'?")
    (tmp_path / "custom.yaml").write_text("extends: family/wol\nseed: 3\n")
    assert load_recipe(tmp_path / "custom.yaml").data.languages == ["wol"]
    assert load_recipe(Path("configs/t4.yaml"), ["data.train=a"]).lora.rank


def test_pyproject_lists_every_package():
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["packages"]
    found = {".".join(path.parent.relative_to(ROOT).parts) for path in (ROOT / "dondo").rglob("__init__.py")}
    assert set(listed) == found | {"dondo.configs"}


@pytest.mark.parametrize(
    "settings",
    [[], ["data.max_duration_s=3"], ["data.languages=swh", "model.text_policy=informal"], ["data.dev={}/test.jsonl"]],
    ids=str,
)
def test_prepared_index_skips_audio_probing_and_gives_identical_training(
    cli, train, corpus, tmp_path, monkeypatch, settings
):
    prepared, decoded, original_probe = tmp_path / "prepared", [], training_corpus.inspect_all_audio
    cli("prepare", corpus, "-o", prepared, "--workers", 1)

    def record_probe(rows, *arguments, **options):
        decoded.extend(rows)
        return original_probe(rows, *arguments, **options)

    monkeypatch.setattr(training_corpus, original_probe.__name__, record_probe)
    settings = [f"data.train={prepared}", *(setting.format(prepared) for setting in settings), "stages.main.steps=1"]
    if "data.dev" in settings[1]:
        settings[0] += "/train.jsonl"
    indexed = read_record(train(*settings, name="indexed"))
    assert not decoded
    (prepared / index.INDEX_FILE).unlink()
    probed = read_record(train(*settings, name="probed"))
    assert decoded
    assert (indexed["data"], indexed["stages"][1]["log"]) == (probed["data"], probed["stages"][1]["log"])


@pytest.mark.parametrize("change", ["manifest", "audio", "index"])
def test_stale_or_corrupt_index_is_ignored(cli, own_corpus, tmp_path, change):
    from dondo.data.checks import RowLimits
    from dondo.text.policy import load_policy

    cli("prepare", own_corpus, "-o", tmp_path / "original", "--workers", 1)
    prepared = shutil.move(tmp_path / "original", tmp_path / "moved")
    assert len(index.read_index(str(prepared), load_policy(), RowLimits())) == 35
    if change == "manifest":
        write_lines(prepared / "dev.jsonl", read_lines(prepared / "dev.jsonl")[1:])
    elif change == "audio":
        shutil.rmtree(own_corpus / "audio")
    else:
        (prepared / index.INDEX_FILE).write_bytes(b"truncated")
    assert index.read_index(str(prepared), load_policy(), RowLimits()) is None
