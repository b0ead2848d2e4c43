"""The T4 notebook, executed on a tiny model with mocks of Google Drive and pip."""

import json
import shutil
import sys
from importlib.metadata import version
from types import SimpleNamespace

import pytest
from helpers import ROOT, read_record

from dondo.artifacts.released import REGIONAL_SUFFIXES
from dondo.training.trainer import CtcTrainer

CELLS = json.loads((ROOT / "notebooks" / "fine_tune_t4.ipynb").read_text(encoding="utf-8"))["cells"]
CODE_CELLS = {cell["id"]: cell for cell in CELLS if cell["cell_type"] == "code"}
STEP_COUNTS = {"head": 1, "main": 2, "anneal": 1}
LENGTH_KEYS = ("steps", "evaluations")  # Each evaluation saves a checkpoint.


def execute_cells(overrides, cell_ids=CODE_CELLS):
    """Execute cells in a new namespace, as a new kernel does. `overrides` replaces the names that they define."""
    namespace = {}
    for cell_id in cell_ids:
        exec(compile("".join(CODE_CELLS[cell_id]["source"]), cell_id, "exec"), namespace)
        namespace.update({name: value for name, value in overrides.items() if name in namespace})
    return namespace


@pytest.fixture
def settings(tmp_path):
    paths = {"INSTALL_SOURCE": ROOT, "DATA": tmp_path / "data", "PROJECT_DIRECTORY": tmp_path / "project"}
    return {name: str(path) for name, path in paths.items()} | {"REQUIRE_GPU": False}


def test_notebook_has_no_outputs_and_names_a_released_checkpoint():
    assert all((cell["outputs"], cell["execution_count"]) == ([], None) for cell in CODE_CELLS.values())
    assert execute_cells({}, ["settings"])["BASE_MODEL"].removeprefix("KhayaAI/w2v-bert-") in REGIONAL_SUFFIXES


def test_notebook_resumes_after_a_disconnect_then_scores_and_stages_the_model(
    cli, settings, corpus, baseline_checkpoint, microbatches, tmp_path, monkeypatch, capsys
):
    commands, mount_point = [], tmp_path / "drive"
    project_directory = mount_point / "Ng'ang'a $HOME; {a}, [ĩ] #1"

    def mount_drive(path):
        if not mount_point.exists():
            shutil.copytree(corpus, f"{path}/my corpus")

    def run_in_process(module, *arguments):
        commands.append((module, *map(str, arguments)))
        if module == "dondo":
            print(cli(*arguments).out)

    def disconnect_at_third_step(*arguments, **options):
        if len(microbatches) == 2:
            raise MemoryError
        return compute_loss(*arguments, **options)

    monkeypatch.setitem(sys.modules, "google.colab", SimpleNamespace(drive=SimpleNamespace(mount=mount_drive)))
    settings |= {
        "run_module": run_in_process,
        "DRIVE_MOUNT_POINT": str(mount_point),
        "DATA": str(mount_point / "my corpus"),
        "PROJECT_DIRECTORY": str(project_directory),
        "LANGUAGE": "swh",
        "BASE_MODEL": str(shutil.copytree(baseline_checkpoint, tmp_path / "w2v-bert-kik_mer_sna_en_fra")),
        "OVERRIDES": [
            *(f"stages.{name}.{key}={count}" for name, count in STEP_COUNTS.items() for key in LENGTH_KEYS),
            "batch.seconds=10",
        ],
    }
    compute_loss = CtcTrainer.compute_loss
    with monkeypatch.context() as patch, pytest.raises(MemoryError):
        patch.setattr(CtcTrainer, "compute_loss", disconnect_at_third_step)
        execute_cells(settings)
    assert [command[1] for command in commands] == ["install", "--version", "prepare", "audit", "train"]
    assert {ROOT.as_uri(), f"torch=={version('torch')}", f"numpy=={version('numpy')}"} <= set(commands[0])

    commands.clear()
    execute_cells(settings)
    assert [command[1] for command in commands] == ["install", "--version", "prepare", "train", "eval", "publish"]
    assert len(microbatches) == sum(STEP_COUNTS.values())
    record = read_record(project_directory / "run")
    assert record["finished"]
    assert record["recipe"]["lora"]["rank"] == 32
    assert {path.name for path in project_directory.iterdir()} == {"audit.html", "corpus", "run", "report.html"}
    publish_output, _, model_card = capsys.readouterr().out.partition("\n---\n")
    assert "Nothing was uploaded" in publish_output
    assert "1120 ms" in model_card


def test_max_hours_limits_prepare_and_audits_only_the_subset(settings, tmp_path):
    commands = []
    settings |= {"MAX_HOURS": 20, "run_module": lambda *arguments: commands.append(" ".join(map(str, arguments)))}
    execute_cells(settings, ["settings", "setup", "audit"])
    prepare_command, audit_command = commands
    assert "--max-hours 20" in prepare_command
    assert audit_command.startswith(f"dondo audit {tmp_path / 'project' / 'corpus'} --html")


def test_run_module_passes_arguments_verbatim_and_raises_on_failure(settings, tmp_path, capsys):
    run_module = execute_cells(settings, ["settings", "setup"])["run_module"]
    (path := tmp_path / "a 'b' $HOME; {ĩ}.json").write_text("[42]")
    run_module("json.tool", "--compact", path)
    assert capsys.readouterr().out == "[42]\n"
    with pytest.raises(RuntimeError, match=r"json\.tool exited with status"):
        run_module("json.tool", tmp_path / "missing.json")
    assert "missing.json" in capsys.readouterr().out


@pytest.mark.parametrize("source", ["", "dondo"])
def test_package_name_is_rejected_as_the_install_source(settings, tmp_path, monkeypatch, source):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(FileNotFoundError, match="INSTALL_SOURCE"):
        execute_cells(settings | {"INSTALL_SOURCE": source, "run_module": None})


def test_session_without_a_gpu_is_rejected(monkeypatch):
    monkeypatch.setenv("PATH", "")
    with pytest.raises(RuntimeError, match="no GPU"):
        execute_cells({}, ["settings", "setup"])
