from pathlib import Path

import pytest
from helpers import ROOT, run_python

from dondo.errors import DondoError
from dondo.training.recipe.loading import iterate_keys
from dondo.training.recipe.schema import Recipe, Stage, load_recipe


def test_default_stages_are_head_warm_start_then_annealing():
    recipe = load_recipe(None, ["data.train=a.jsonl"])
    assert recipe.stages[0].head_only
    assert [stage.learning_rate for stage in recipe.stages[1:]] == [5e-5, 5e-6, 5e-7]
    assert (recipe.model.layerdrop, recipe.report_to) == (0, [])


def test_command_line_overrides_are_parsed_by_field_type():
    overrides = ["data.train=a: b #1.jsonl", "output=010", "stages.main.learning_rate=1e-4", "stages.0.steps=7"]
    recipe = load_recipe(None, [*overrides, "data.languages=[Kikuyu, no]", "stages.main.patience=null"])
    assert (recipe.data.train, recipe.output, recipe.data.languages) == (["a: b #1.jsonl"], "010", ["kik", "nor"])
    assert (recipe.stages[1].learning_rate, recipe.stages[1].patience, recipe.stages[0].steps) == (1e-4, None, 7)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("model.layer=4", "Unknown recipe key 'model.layer'. Did you mean 'layers'?"),
        ("modle.layers=4", "Did you mean 'model'?"),
        ("layers=4", "Did you mean 'model.layers'?"),
        ("learning_rate=1", "Did you mean 'stages.NAME.learning_rate'?"),
        ("stages.main.lr=1", "Did you mean 'learning_rate'?"),
        ("stages.mian.epochs=1", "Did you mean 'main'?"),
        ("batch.seconds=-1", "batch.seconds='-1': Input should be greater than 0"),
        ("stages.main.learning_rate=nan", "finite"),
        ("stages.main.name=../x", "stages.1.name"),
        ("stages.main.name=head", "its own name"),
        ("model=4", "a section"),
        ("seed", "key=value"),
        ("data.train=[]", "data.train is not set"),
    ],
)
def test_invalid_override_error_names_the_key(override, message):
    with pytest.raises(DondoError) as error:
        load_recipe(None, ["data.train=a", override])
    assert message in str(error.value)


def test_duplicate_yaml_key_is_rejected(tmp_path):
    (tmp_path / "r.yaml").write_text("data: {train: a}\nseed: 1\nseed: 2\n")
    with pytest.raises(DondoError, match="line 3: 'seed' is given twice"):
        load_recipe(tmp_path / "r.yaml")


def test_stage_inherits_the_data_keys_that_it_does_not_set():
    recipe = load_recipe(None, ["data.train=a", "data.dev=d", "data.balance=1", "stages.anneal.data.train=b"])
    data = recipe.get_stage_data(recipe.stages[2])
    assert (data.train, data.dev, data.balance) == (["b"], ["d"], 1)


@pytest.mark.parametrize("path", sorted((ROOT / "configs").glob("*-cpu.yaml")), ids=lambda path: path.name)
def test_cpu_recipes_require_only_training_data(path):
    assert load_recipe(path, ["data.train=a"]).data.train == ["a"]
    with pytest.raises(DondoError, match=r"data\.train is not set"):
        load_recipe(path)


def test_extends_merges_sections_and_rejects_cycles(tmp_path):
    (tmp_path / "base.yaml").write_text("data: {train: [a, b], balance: 1}\nseed: 3\n")
    (tmp_path / "child.yaml").write_text("extends: base.yaml\ndata: {train: c}\n")
    recipe = load_recipe(tmp_path / "child.yaml")
    assert (recipe.data.train, recipe.data.balance, recipe.seed) == (["c"], 1, 3)
    (tmp_path / "base.yaml").write_text("extends: child.yaml\n")
    with pytest.raises(DondoError, match="extends itself"):
        load_recipe(tmp_path / "child.yaml")


def test_key_reference_is_up_to_date_and_lists_every_key(cli):
    reference = (ROOT / "docs" / "recipe-keys.md").read_text(encoding="utf-8")
    assert reference == cli("recipes", "--keys").out, "Run `dondo recipes --keys > docs/recipe-keys.md`."
    keys = [key for key in iterate_keys(Recipe) if not key.startswith("stages.NAME.data.")]
    leaves = [key for key in keys if not any(other.startswith(f"{key}.") for other in keys)]
    assert [key for key in leaves if f"`{key}`" not in reference] == []


def test_key_reference_uses_the_standard_terms(cli):
    terms = [
        "SpecAugment", "early stopping", "batch size", "gradient accumulation", "gradient checkpointing",
        "mixed precision", "learning rate", "warmup", "tokenizer", "quantization", "cache-aware streaming", "LoRA",
        "speed perturbation", "gradient clipping", "text normalization",
    ]  # fmt: skip
    reference = cli("recipes", "--keys").out.lower()
    assert [term for term in terms if term.lower() not in reference] == []


@pytest.mark.parametrize("source", [None, "t4", "configs/t4.yaml", ROOT / "configs" / "t4.yaml"], ids=str)
def test_load_with_python_values_equals_command_line_overrides(source):
    overrides = {
        "data.train": [Path("a"), "b"],
        "output": Path("runs/x"),
        "augment.snr_db": (15, 5),
        "stages.main.patience": None,
        "stages.0.steps": 7,
    }
    arguments = ["data.train=[a, b]", "output=runs/x", "augment.snr_db=[15, 5]", "stages.main.patience=null"]
    recipe = Recipe.load(source, overrides)
    assert recipe == load_recipe(source and Path(source), [*arguments, "stages.0.steps=7"])
    assert (recipe.data.train, recipe.output, recipe.augment.snr_db) == (["a", "b"], "runs/x", (5, 15))
    assert (recipe.stages[0].steps, recipe.stages[1].patience, recipe.lora.rank) == (7, None, 32 if source else 0)


@pytest.mark.parametrize("text", ["[a, b]", "{a: b}", "null", "~"])
def test_python_string_override_is_not_parsed_as_yaml(text):
    assert Recipe.load(None, {"data.train": text}).data.train == [text]
    assert Recipe.load("family/wol").with_overrides({"output": text}).output == text


@pytest.mark.parametrize(
    ("key", "value"),
    [("model.layer", "4"), ("stages.mian.epochs", "1"), ("batch.seconds", "-1"), ("model", "4"), ("data.train", [])],
)
def test_python_overrides_raise_the_command_line_errors(key, value):
    with pytest.raises(DondoError) as expected:
        load_recipe(None, ["data.train=a", f"{key}={value}"])
    with pytest.raises(DondoError) as from_load:
        Recipe.load(None, {"data.train": "a", key: value})
    with pytest.raises(DondoError) as from_copy:
        Recipe.load(None, {"data.train": "a"}).with_overrides({key: value})
    assert str(from_load.value) == str(from_copy.value) == str(expected.value)


@pytest.mark.parametrize(
    ("source", "overrides", "message"),
    [
        ("family/wolof", {}, "Did you mean 'family/wol'"),
        ("studies/methods", {}, "dondo ablate"),
        ("t4", {("data", "train"): "a"}, "is not a string"),
        ("family/wol", {"output.name": "a"}, "Cannot set output.name"),
    ],
)
def test_load_rejects_invalid_source_or_key(source, overrides, message):
    with pytest.raises(DondoError, match=message):
        Recipe.load(source, overrides)


def test_overrides_modify_neither_the_recipe_nor_their_values():
    stages = [{"name": "first", "learning_rate": 1e-3}, Stage(name="second", learning_rate=1e-4)]
    recipe = Recipe.load("family/wol")
    changed = recipe.with_overrides({"stages": stages, "stages.first.steps": 3, "stages.second.steps": 4})
    assert [(stage.name, stage.steps) for stage in changed.stages] == [("first", 3), ("second", 4)]
    assert stages == [{"name": "first", "learning_rate": 1e-3}, Stage(name="second", learning_rate=1e-4)]
    assert recipe == Recipe.load("family/wol")


def test_with_overrides_reaches_inherited_stage_data_and_keeps_assigned_values():
    recipe = Recipe.load("swahili-quick-cpu", {"data.train": "a"})
    recipe.lora.rank = 4
    changed = recipe.with_overrides({"data.train": "b"}).with_overrides({"data.max_hours": 2})
    head_data = changed.get_stage_data(changed.stages[0])
    assert (head_data.train, head_data.max_hours, changed.data.max_hours) == (["b"], 0.13, 2)
    assert changed == Recipe.load("swahili-quick-cpu", {"data.train": "b", "data.max_hours": 2, "lora.rank": 4})


def test_override_does_not_propagate_through_a_yaml_alias():
    recipe = Recipe.load("kenya", {"stages.head.data.languages": "luo"})
    assert [stage.data.languages for stage in recipe.stages[:2]] == [["luo"], ["swh"]]


def test_loading_a_recipe_does_not_import_torch():
    script = "import sys, dondo; dondo.Recipe.load('family/wol'); assert 'torch' not in sys.modules"
    result = run_python("-c", script)
    assert result.returncode == 0, result.stderr


def list_stage_names(*overrides):
    return [stage.name for stage in load_recipe(None, ["data.train=a", *overrides]).stages]


def test_override_adds_or_removes_one_stage():
    assert list_stage_names("stages.polish=null", "stages.0=null") == ["main", "anneal"]
    assert list_stage_names("stages.stream={learning_rate: 1e-5}")[-2:] == ["polish", "stream"]
    assert list_stage_names("stages.bridge={learning_rate: 5e-5, before: main}")[:3] == ["head", "bridge", "main"]
    recipe = Recipe.load(None, {"data.train": "a"}).with_overrides({"stages.anneal": {"learning_rate": 1e-6}})
    assert (recipe.stages[2].name, recipe.stages[2].learning_rate) == ("anneal", 1e-6)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("stages.mian={epochs: 2}", "Did you mean 'main'"),
        ("stages.polsh=null", "Did you mean 'polish'"),
        ("stages.bridge={learning_rate: 1e-5, before: mian}", "Did you mean 'main'"),
        ("stages.head.auto_length.min_steps=2000", "exceeds max_steps"),
    ],
)
def test_invalid_stage_override_names_the_cause(override, message):
    with pytest.raises(DondoError, match=message):
        list_stage_names(override)


@pytest.mark.parametrize(
    ("hours", "overrides", "expected"),
    [
        (1 / 6, [], [100, 400, 160, 40]),
        (10, [], [150, 3000, 1200, 300]),
        (1000, [], [1000, 150_000, 30_000, 7500]),
        (1 / 6, ["stages.main.epochs=3", "stages.anneal.steps=7"], [100, 15, 7, 40]),
    ],
)
def test_default_stage_lengths_are_bounded_unless_overridden(hours, overrides, expected):
    recipe = load_recipe(None, ["data.train=a", *overrides])
    assert [stage.get_step_count(hours * 3600 / recipe.batch.seconds) for stage in recipe.stages] == expected
