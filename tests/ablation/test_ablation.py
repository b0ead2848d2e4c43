import json

import pytest
import torch
from helpers import ROOT, load_weights, read_lines, read_record

from dondo import DondoError
from dondo.ablation.study import load_study
from dondo.training import stages

STUDIES = ROOT / "configs" / "studies"
ARMS = {"slow": {}, "fast": {"stages.main.learning_rate": 0.02}, "duplicate": None}
TWO_STAGES = ["main", "anneal"]
ARM_STAGES = {  # By built-in study and arm: the stages after `head`.
    "annealing": {
        "one-step": ["main"],
        "two-step": TWO_STAGES,
        "three-step": [*TWO_STAGES, "polish"],
        "constant": TWO_STAGES,
        "cosine": ["main"],
    },
    "conditioning": dict.fromkeys(["none", "prefix", "self-conditioned"], TWO_STAGES),
    "regional": dict.fromkeys(["monolingual", "regional"], TWO_STAGES),
    "bridge": dict.fromkeys(["base", "bridge"], TWO_STAGES),
    "methods": dict.fromkeys(["plain", "lora", "lau"], TWO_STAGES),
}


@pytest.fixture
def ablate(cli, recipe, tmp_path):
    """Runs `dondo ablate` with the keyword arguments as the `study` section."""

    def run(*overrides, error=None, **study_section):
        content = {
            "extends": str(recipe),
            "output": str(tmp_path / "out"),
            "model": {"layers": 2},
            "study": study_section,
        }
        (path := tmp_path / "trial.yaml").write_text(json.dumps(content))
        result = cli("ablate", path, *overrides, "--json", error=error)
        return result if error else result.json()

    run.directory = tmp_path / "out" / "trial"
    return run


@pytest.fixture
def trained_stages(monkeypatch):
    """The arm directory, seed and name of each stage that is trained and not taken from the stage cache."""
    calls, original = [], stages.StageRunner.run_stage

    def record_stage(self, index, stage):
        calls.append((self.run.path.parent.name, self.run.recipe.seed, stage.name))
        original(self, index, stage)

    monkeypatch.setattr(stages.StageRunner, original.__name__, record_stage)
    return calls


def test_arms_share_common_stages_and_match_standalone_runs(ablate, train, trained_stages):
    results = ablate("model.frozen_layers=1", arms=ARMS, seeds=[0, 5])
    assert trained_stages == [
        (arm, seed, stage) for seed in (0, 5) for arm, stage in (("slow", "head"), ("slow", "main"), ("fast", "main"))
    ]
    standalone = train("model.layers=2", "model.frozen_layers=1", "stages.main.learning_rate=0.02", "seed=5")
    torch.testing.assert_close(
        load_weights(ablate.directory / "fast" / "seed-5"), load_weights(standalone), atol=0, rtol=0
    )
    assert (
        read_record(ablate.directory / "fast" / "seed-5")["stages"][1]["log"]
        == read_record(standalone)["stages"][1]["log"]
    )

    duplicate, fast = (results["arms"][name]["difference"] for name in ("duplicate", "fast"))
    assert (duplicate["cer"], duplicate["intervals"]["cer"]) == (0, [0, 0])
    final_scores = {name: arm["stages"][-1]["languages"] for name, arm in results["arms"].items()}
    for code in ("swh", "tsn"):
        by_seed = [
            min(
                read_record(ablate.directory / "fast" / f"seed-{seed}")["stages"][1]["evaluations"][::-1],
                key=lambda evaluation: evaluation["score"],
            )
            for seed in (0, 5)
        ]
        assert final_scores["fast"][code]["cer"] == pytest.approx(
            sum(best["languages"][code]["cer"] for best in by_seed) / 2, abs=1e-3
        )
        assert fast["languages"][code]["cer"] == pytest.approx(
            final_scores["fast"][code]["cer"] - final_scores["slow"][code]["cer"], abs=1e-3
        )
    assert json.loads((ablate.directory / "results.json").read_text()) == results
    assert "| fast | main | 8 |" in (ablate.directory / "report.md").read_text()
    assert (ablate.directory / "curves.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    "overrides",
    [
        {"stages.main.frozen_layers": 2},
        {"stages.main.data.languages": "swh", "data.languages": "swh"},
        {"model": {"dropout": 0}},
    ],
)
def test_stage_is_not_shared_if_a_setting_that_affects_it_differs(ablate, trained_stages, overrides):
    ablate("stages.main.steps=1", arms={"baseline": {}, "changed": overrides}, seeds=0)
    assert ("changed", 0, "head") in trained_stages


def test_interrupted_study_resumes_and_never_evaluates_the_test_split(ablate, trained_stages, monkeypatch, own_corpus):
    original = stages.StageRunner.score_dev

    def interrupt(self, *arguments):
        if self.run.path.parent.name == "fast" and self.run.record.stages[-1].step == 4:
            raise DondoError("stopped")
        return original(self, *arguments)

    with monkeypatch.context() as patch:
        patch.setattr(stages.StageRunner, original.__name__, interrupt)
        ablate(arms=ARMS, seeds=0, error="stopped")
    trained_stages.clear()
    resumed = ablate(arms=ARMS, seeds=0)
    assert trained_stages == [("fast", 0, "main")]
    (own_corpus / "test.jsonl").unlink()
    assert ablate(f"data.train={own_corpus}", f"output={own_corpus / 'uninterrupted'}", arms=ARMS, seeds=0) == resumed
    scored = {row["id"] for row in read_lines(ablate.directory / "fast" / "seed-0" / "dev_rows.jsonl")}
    assert scored == {row["audio_filepath"] for row in read_lines(own_corpus / "dev.jsonl")}


def test_grid_expands_to_all_combinations_and_arm_names_are_escaped(ablate, tmp_path):
    results = ablate(arms={"../<b>|$x^$": {}}, grid={"stages.main.steps": [1, 2], "select_by": ["cer"]}, seeds=0)
    assert list(results["arms"]) == [f"../<b>|$x^$, stages.main.steps={steps}, select_by=cer" for steps in (1, 2)]
    assert len(list(ablate.directory.glob("*/seed-0/model"))) == 2
    assert r"| ../\<b\>\|\$x^\$," in (ablate.directory / "report.md").read_text()


@pytest.mark.parametrize(
    ("study_section", "message"),
    [
        ({"arms": {"one": {}}}, "two arms or more"),
        ({"arms": ARMS, "control": "slo"}, "Did you mean 'slow'"),
        ({"arms": ARMS, "seed": 1}, "Did you mean 'seeds'"),
        ({"arms": ARMS | {"last": {"model.layer": 2}}}, "In the arm 'last': Unknown recipe key 'model.layer'"),
        ({"arms": ARMS | {"last": {"model.layers": 9}}}, "has 3"),
        ({"arms": ARMS | {"last": {"seed": 9}}}, "Use study.seeds"),
        ({"arms": ARMS, "per_language": "fast"}, "List them in data.languages"),
        ({"grid": {f"key{index}": [1, 2] for index in range(40)}}, "more than 1000 runs"),
    ],
)
def test_invalid_arm_is_rejected_before_training(ablate, trained_stages, study_section, message):
    ablate(**study_section, error=message)
    assert trained_stages == []


def test_annealing_arms_have_equal_step_counts():
    arms = load_study(STUDIES / "annealing.yaml", ["data.train=a", "study.step_scale=10"]).arms
    assert {sum(stage.steps for stage in arm[0][0].stages) for arm in arms.values()} == {6400}


@pytest.mark.parametrize("name", ARM_STAGES)
def test_built_in_study_trains_distinct_arms_and_compares_them(cli, base, run, corpus, embedder, tmp_path, name):
    study_overrides = {
        "regional": ["data.languages=swh,tsn"],
        "bridge": ["data.languages=tsn", f"study.arms.bridge.model.base={run}"],
        "methods": [f"semantic.model={embedder}"],
    }
    tiny_overrides = [
        f"model.base={base}",
        "model.layers=2",
        "model.frozen_layers=1",
        "study.step_scale=0.004",
        "study.seeds=0",
    ]
    result = cli(
        "ablate",
        STUDIES / f"{name}.yaml",
        f"data.train={corpus}",
        f"output={tmp_path}",
        *tiny_overrides,
        *study_overrides.get(name, []),
    )
    assert "paired bootstrap" in result.out
    arms = json.loads((tmp_path / name / "results.json").read_text())["arms"]
    assert [arm["difference"]["rows"] for arm in list(arms.values())[1:]] == [2 if name == "bridge" else 5] * (
        len(arms) - 1
    )
    assert [(arm, [stage["name"] for stage in result["stages"]]) for arm, result in arms.items()] == [
        (arm, ["head", *later_stages]) for arm, later_stages in ARM_STAGES[name].items()
    ]
    checkpoints = [path.read_bytes() for path in (tmp_path / name).glob("*/*/model/model.safetensors")]
    assert len(checkpoints) == len(arms) + (name == "regional")  # Its monolingual arm trains two models.
    assert name == "annealing" or len(set(checkpoints)) == len(checkpoints)  # One-step stages cannot show a schedule.
    cli("train", STUDIES / f"{name}.yaml", error="dondo ablate")


@pytest.mark.parametrize(
    ("name", "arm_count"), [("new-speakers", 6), ("self-training", 2), ("distillation", 3), ("streaming", 2)]
)
def test_accuracy_study_trains_distinct_arms_of_equal_length(
    cli, base, baseline_checkpoint, corpus, unlabeled_pool, tmp_path, name, arm_count
):
    study_overrides = {
        "self-training": [
            f"model.base={baseline_checkpoint}",
            f"study.arms.self-training.data.unlabeled={unlabeled_pool}",
        ],
        "distillation": [f"data.unlabeled={unlabeled_pool}", f"model.teacher={baseline_checkpoint}"],
    }
    data_overrides = [f"data.train={corpus}", "data.languages=swh", f"output={tmp_path}"]
    model_overrides = [f"model.base={base}", "model.layers=2", "model.frozen_layers=1"]
    path, overrides = STUDIES / f"{name}.yaml", [*data_overrides, *model_overrides, *study_overrides.get(name, [])]
    recipes = [arm[0][0] for arm in load_study(path, overrides).arms.values()]
    assert len({recipe.model_dump_json(exclude={"output"}) for recipe in recipes}) == arm_count
    assert len({tuple(stage.get_step_count(100) for stage in recipe.stages) for recipe in recipes}) == 1
    assert "paired bootstrap" in cli("ablate", path, *overrides, "study.step_scale=0.01", "study.seeds=0").out
    stage_lists = [read_record(directory)["stages"] for directory in (tmp_path / name).glob("*/seed-0")]
    assert len({tuple(stage["step"] for stage in stages) for stages in stage_lists}) == 1
    assert len({stages[-1]["log"][-1]["loss"] for stages in stage_lists}) == len(stage_lists) == arm_count
