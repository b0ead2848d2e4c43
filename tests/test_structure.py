"""The package layering, and the optional dependencies of each layer."""

import ast
from graphlib import CycleError, TopologicalSorter

import pytest
from helpers import ROOT, run_python, write_lines

# A package imports only from later layers. The root modules, such as `dondo.errors`, are the last layer.
LAYERS = [
    {"__main__"},
    {"cli", "sample"},
    {"__init__"},
    {"ablation", "serving", "publishing", "export"},
    {"training"},
    {"workflows"},
    {"evaluation"},
    {"inference"},
    {"data", "decoding", "model"},
    {"artifacts"},
    {"audio", "text"},
]


def build_import_graph(package_directory):
    """Maps each module to those that it imports, including inside functions and under TYPE_CHECKING."""
    paths = {
        ".".join(path.relative_to(package_directory.parent).with_suffix("").parts): path
        for path in package_directory.rglob("*.py")
    }

    def resolve_module(name):
        if name in paths or f"{name}.__init__" in paths:
            return name if name in paths else f"{name}.__init__"
        return resolve_module(name.rpartition(".")[0]) if name else None

    graph = {}
    for module, path in paths.items():
        names = []
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.Import):
                names += [alias.name for alias in node.names]
            elif isinstance(node, ast.ImportFrom):
                parents = module.split(".")[: -node.level] if node.level else []
                names += [".".join(filter(None, [*parents, node.module, alias.name])) for alias in node.names]
        graph[module] = set(map(resolve_module, names)) - {None, module}
    return graph


def get_layer_index(module):
    package = module.split(".")[1]
    return next((index for index, layer in enumerate(LAYERS) if package in layer), len(LAYERS))


def find_upward_imports(graph):
    return sorted(
        (module, imported)
        for module, imports in graph.items()
        for imported in imports
        if imported.split(".")[1] != module.split(".")[1]
        and get_layer_index(imported) <= min(get_layer_index(module), len(LAYERS) - 1)
    )


def run_without_modules(modules, code):
    return run_python("-c", f"import sys; sys.modules.update(dict.fromkeys({modules!r}))\n{code}")


def test_no_import_is_upward_or_circular():
    graph = build_import_graph(ROOT / "dondo")
    packages = {module.split(".")[1] for module in graph if module.count(".") > 1}
    assert packages <= set().union(*LAYERS)
    assert find_upward_imports(graph) == []
    TopologicalSorter(graph).prepare()


@pytest.mark.parametrize(
    "statement",
    [
        "import dondo.training.api",
        "import dondo.training.api as api",
        "from dondo.training import api",
        "from ..training.api import train",
        "def load():\n    from dondo.training.api import train",
    ],
)
def test_every_form_of_import_is_detected(tmp_path, statement):
    for name, source in {"text/policy.py": statement, "training/api.py": "import dondo.text.policy"}.items():
        (path := tmp_path / "dondo" / name).parent.mkdir(parents=True)
        path.write_text(source)
    graph = build_import_graph(tmp_path / "dondo")
    assert find_upward_imports(graph) == [("dondo.text.policy", "dondo.training.api")]
    with pytest.raises(CycleError):
        TopologicalSorter(graph).prepare()


def test_text_data_and_scoring_need_neither_torch_nor_the_network(corpus, tmp_path):
    hypotheses = write_lines(tmp_path / "h.jsonl", [{"text": "neno"}] * 6)
    commands = [["score", str(corpus), str(hypotheses)], ["prepare", str(corpus), "-o", str(tmp_path / "out")]]
    code = f"from dondo.cli import app\nfor command in {commands!r}: app(command, standalone_mode=False)"
    result = run_without_modules(["torch", "transformers", "huggingface_hub", "evaluate"], code)
    assert result.returncode == 0, result.stderr
    assert "WER" in result.stdout


def test_artifacts_do_not_import_torch():
    modules = [f"dondo.artifacts.{path.stem}" for path in (ROOT / "dondo" / "artifacts").glob("[a-z]*.py")]
    result = run_without_modules(["torch", "transformers"], f"import {', '.join(modules)}")
    assert result.returncode == 0, result.stderr


def test_missing_dependency_is_named_without_a_traceback():
    result = run_without_modules(["torch"], "from dondo.cli import main; main(['train', 'data.train=corpus'])")
    assert (result.returncode, result.stderr.count("\n")) == (1, 1)
    assert "torch" in result.stderr


def test_missing_dondo_module_is_not_reported_as_a_dependency():
    code = "from dondo.cli import main; main(['train', 'data.train=corpus'])"
    assert "Traceback" in run_without_modules(["dondo.training.api"], code).stderr


def test_speed_benchmark_needs_only_torch_transformers_and_accelerate():
    code = """
from benchmarks import speed, systems
setup = systems.Setup(1, "fp32", "cpu", 1, None)
speed.time_inference(setup, [0.5], 1)
for system in speed.SYSTEMS:
    print(speed.time_training(system, setup, "1", 1)[0] > 0)
"""
    result = run_without_modules(["av", "ftfy", "jiwer", "pydantic", "datasets", "openpyxl"], code)
    assert result.returncode == 0, result.stderr
    assert result.stdout.split()[-2:] == ["True", "True"]
