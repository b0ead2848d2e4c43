"""Several nodes, SIGTERM and FSDP, in real processes on the loopback interface."""

import gc
import os
import signal
import socket
import subprocess
import sys
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import psutil
import pytest
import torch
import transformers
from helpers import NONZERO_GRADIENT_SEED, ROOT, find_free_port, load_weights, read_record, run_python

from dondo.training.api import run_recipe
from dondo.training.distributed import (
    StopRequest,
    _use_gloo_interface,
    find_gloo_interface,
    ignore_fsdp_view_warning,
    pause_gc,
)
from dondo.training.recipe.builtin import list_builtin_files
from dondo.training.recipe.schema import load_recipe

GPU_COUNT = torch.cuda.device_count()
SETTINGS = ["stages.head.learning_rate=1e-3", "stages.main.learning_rate=1e-4", "model.dropout=0", "batch.workers=1"]
SETTINGS.append(NONZERO_GRADIENT_SEED)
# `dondo train`, which at step 3 of its second stage creates a marker file and waits for SIGTERM.
PAUSE_SCRIPT = """
import os, pathlib, sys, time
from dondo.cli import main
from dondo.training.callbacks import StageMonitor
def pause(self, args, state, *_, **__):
    if (self.stage.name, state.global_step) == ("main", 2):
        pathlib.Path(os.environ["PAUSE_MARKER_DIRECTORY"], os.environ.get("RANK", "0")).touch()
        while not self.stop_request._is_signalled:
            time.sleep(0.05)
StageMonitor.on_step_begin = pause
main(["train", *sys.argv[1:]])
"""
# accelerate turns FSDP on only for accelerators, although torch can shard on a CPU too.
CPU_FSDP_PATCH = """
from accelerate import DistributedType, PartialState
from accelerate.state import AcceleratorState
initialize = AcceleratorState.__init__
def initialize_with_fsdp(self, *args, fsdp_plugin=None, **options):
    initialize(self, *args, fsdp_plugin=fsdp_plugin, **options)
    if fsdp_plugin:
        self.fsdp_plugin = fsdp_plugin
        self.distributed_type = PartialState().distributed_type = DistributedType.FSDP
AcceleratorState.__init__ = initialize_with_fsdp
"""


def run_until_sigterm(tmp_path, script, launchers, *arguments, process_count=2):
    """Run the launchers until they pause, send SIGTERM, and return their exit codes and output."""
    (tmp_path / "paused").mkdir()
    (tmp_path / "script.py").write_text(script)
    environment = os.environ | {"OMP_NUM_THREADS": "1", "PAUSE_MARKER_DIRECTORY": str(tmp_path / "paused")}
    with (tmp_path / "output").open("w") as output:
        options = {"cwd": ROOT, "env": environment, "stdout": output, "stderr": output, "start_new_session": True}
        commands = (
            [sys.executable, *map(str, (*launcher, tmp_path / "script.py", *arguments))] for launcher in launchers
        )
        nodes = [subprocess.Popen(command, **options) for command in commands]
        try:
            deadline = time.monotonic() + 200
            while len(list((tmp_path / "paused").iterdir())) < process_count:
                assert time.monotonic() < deadline, (tmp_path / "output").read_text()
                assert all(node.poll() is None for node in nodes), (tmp_path / "output").read_text()
                time.sleep(0.1)
        finally:
            for node in nodes:
                if node.poll() is None:
                    os.killpg(node.pid, signal.SIGTERM)
        exit_codes = [node.wait(100) for node in nodes]
    return exit_codes, (tmp_path / "output").read_text()


def build_launch_arguments(config, port, *options):
    return [
        "-m",
        "accelerate.commands.launch",
        "--config_file",
        list_builtin_files()[config],
        "--main_process_port",
        port,
        *options,
    ]


@pytest.fixture(scope="module")
def uninterrupted_run(tmp_path_factory, recipe):
    output_directory = tmp_path_factory.mktemp("uninterrupted")
    run_recipe(load_recipe(recipe, [*SETTINGS, "batch.workers=0", f"output={output_directory}"]))
    return output_directory


@pytest.mark.skipif(GPU_COUNT > 0, reason="two nodes would share a GPU")
def test_two_nodes_are_stopped_and_resume_as_one_process(cli, recipe, uninterrupted_run, tmp_path):
    arguments, port = [recipe, *SETTINGS, f"output={tmp_path / 'run'}"], find_free_port()
    nodes = [build_launch_arguments("accelerate/nodes", port, "--machine_rank", rank) for rank in (0, 1)]
    _, output = run_until_sigterm(tmp_path, PAUSE_SCRIPT, nodes, *arguments)
    assert output.count("Stopped in main, and saved at step 3") == 1, output
    stage = read_record(tmp_path / "run")["stages"][1]
    assert (stage["step"], stage["finished"], stage["checkpoint"]) == (3, False, "checkpoints/main/checkpoint-3")
    cli("publish", tmp_path / "run", "org/name", "--dry-run", error="is not finished")
    assert len(list((tmp_path / "run" / ".cache" / "probes").iterdir())) == 1  # Decoded once, not once a node.

    assert "Resuming main at step 3" in cli("train", *arguments, "batch.workers=0").err
    assert [start["processes"] for start in read_record(tmp_path / "run")["environments"]] == [2, 1]
    torch.testing.assert_close(load_weights(tmp_path / "run"), load_weights(uninterrupted_run), atol=2e-5, rtol=0)


def test_one_process_exits_cleanly_on_sigterm(recipe, tmp_path):
    exit_codes, output = run_until_sigterm(
        tmp_path, PAUSE_SCRIPT, [[]], recipe, *SETTINGS, f"output={tmp_path / 'run'}", process_count=1
    )
    assert exit_codes == [0], output
    assert "saved at step 3" in output
    assert "Traceback" not in output


@pytest.mark.skipif(GPU_COUNT == 1, reason="needs two GPUs, or none")
def test_fsdp_stops_resumes_and_saves_a_transformers_checkpoint(cli, recipe, uninterrupted_run, tmp_path):
    run, prelude = tmp_path / "run", "" if GPU_COUNT else CPU_FSDP_PATCH
    arguments = [recipe, *SETTINGS, "batch.workers=0", f"output={run}"]
    _, output = run_until_sigterm(
        tmp_path, prelude + PAUSE_SCRIPT, [build_launch_arguments("accelerate/fsdp", find_free_port())], *arguments
    )
    assert (run / "checkpoints" / "main" / "checkpoint-3" / "pytorch_model_fsdp.bin").exists(), output
    cli("train", *arguments, error="was begun with FSDP")
    (tmp_path / "resume.py").write_text(prelude + (ROOT / "train.py").read_text())
    result = run_python(
        *build_launch_arguments("accelerate/fsdp", find_free_port()), tmp_path / "resume.py", *arguments, gpus=True
    )
    assert result.returncode == 0, result.stderr
    assert {path.suffix for path in (run / "model").iterdir()} == {".json", ".safetensors"}
    model, report = transformers.AutoModelForCTC.from_pretrained(run / "model", output_loading_info=True)
    assert (model.config.architectures, list(report["missing_keys"])) == (["Wav2Vec2BertForCTC"], [])
    torch.testing.assert_close(
        load_weights(run), load_weights(uninterrupted_run), atol=1e-3 if GPU_COUNT else 2e-5, rtol=0
    )


@pytest.mark.parametrize(
    ("hostname_address", "master", "world_size", "expected"),
    [
        ("127.0.1.1", "10.1.0.1", 2, "ib0"),  # The master's subnet.
        ("127.0.1.1", "node", 2, "eth0"),  # On the master itself.
        ("10.1.0.7", "10.1.0.1", 2, None),
        ("127.0.1.1", "127.0.0.1", 2, None),
        ("127.0.1.1", "10.1.0.1", 1, None),
    ],
)
def test_gloo_avoids_a_loopback_hostname_on_several_nodes(monkeypatch, hostname_address, master, world_size, expected):
    addresses = {"lo": "127.0.0.1", "docker0": "172.17.0.1", "eth0": "192.168.0.7", "ib0": "10.1.0.7"}
    entries = {
        name: [SimpleNamespace(family=socket.AF_INET, address=address, netmask="255.255.0.0")]
        for name, address in addresses.items()
    }
    monkeypatch.setattr(psutil, "net_if_addrs", lambda: entries)
    monkeypatch.setattr(psutil, "net_if_stats", lambda: dict.fromkeys(entries, SimpleNamespace(isup=True)))
    monkeypatch.setattr(socket, "gethostname", lambda: "node")
    monkeypatch.setattr(socket, "gethostbyname", lambda host: hostname_address if host == "node" else host)
    monkeypatch.setenv("MASTER_ADDR", master)
    monkeypatch.setenv("WORLD_SIZE", str(world_size))
    monkeypatch.delenv("GLOO_SOCKET_IFNAME", raising=False)
    assert find_gloo_interface() == expected
    with _use_gloo_interface():
        assert os.environ.get("GLOO_SOCKET_IFNAME") == expected
    assert "GLOO_SOCKET_IFNAME" not in os.environ


@pytest.mark.parametrize("is_gc_enabled", [True, False])
def test_training_contexts_restore_process_settings_in_any_thread(monkeypatch, is_gc_enabled):
    def get_settings():
        return gc.isenabled(), signal.getsignal(signal.SIGTERM), list(warnings.filters)

    def enter_contexts():
        with pause_gc(), StopRequest().handle_sigterm(), ignore_fsdp_view_warning():
            assert not gc.isenabled()

    monkeypatch.setenv("ACCELERATE_USE_FSDP", "true")
    (gc.enable if is_gc_enabled else gc.disable)()
    try:
        expected = get_settings()
        enter_contexts()
        with ThreadPoolExecutor(1) as executor:
            executor.submit(enter_contexts).result()
        assert get_settings() == expected
    finally:
        gc.enable()


def test_several_visible_gpus_without_a_launcher_do_not_use_data_parallel(train, run, monkeypatch):
    initialize = transformers.TrainingArguments.__post_init__

    def initialize_with_two_gpus(self):
        initialize(self)
        self._n_gpu = 2  # What it sets from torch.cuda.device_count().

    monkeypatch.setattr(transformers.TrainingArguments, "__post_init__", initialize_with_two_gpus)
    monkeypatch.setattr(
        torch.nn.DataParallel, "__init__", lambda *_: pytest.fail("the model was wrapped in DataParallel")
    )
    torch.testing.assert_close(load_weights(train()), load_weights(run), atol=1e-3 if GPU_COUNT else 0, rtol=0)


def test_unsupported_fsdp_settings_are_rejected(train, monkeypatch):
    monkeypatch.setenv("ACCELERATE_USE_FSDP", "true")
    train(error="FSDP needs fsdp_version: 2")
    for name, value in (
        ("VERSION", "2"),
        ("STATE_DICT_TYPE", "FULL_STATE_DICT"),
        ("CPU_RAM_EFFICIENT_LOADING", "False"),
    ):
        monkeypatch.setenv(f"FSDP_{name}", value)
    train("lora.rank=2", error="lora.rank does not work with FSDP")


def test_slurm_script_launches_each_node_and_preserves_argument_quoting(tmp_path):
    fake_commands = {
        "scontrol": "printf 'node-a\\nnode-b\\n'",
        "srun": 'SLURM_NODEID=1 exec "$@"',
        "accelerate": "printf '%s\\n' \"$@\"",
        "dondo": f'exec {sys.executable} -m dondo "$@"',
    }
    for name, line in fake_commands.items():
        (tmp_path / name).write_text(f"#!/bin/bash\n{line}\n")
        (tmp_path / name).chmod(0o755)
    slurm = {"JOB_NODELIST": "node-[a-b]", "JOB_NUM_NODES": "2", "GPUS_ON_NODE": "4", "JOB_ID": "12345"}
    environment = {f"SLURM_{name}": value for name, value in slurm.items()} | {"PATH": f"{tmp_path}:{os.defpath}"}
    command = ["bash", list_builtin_files()["accelerate/job"], "family/hau", "data.train=my $corpus"]
    stdout = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True, check=True).stdout

    from accelerate.commands.launch import launch_command_parser

    parsed = launch_command_parser().parse_args(stdout.splitlines()[1:])
    assert (parsed.machine_rank, parsed.num_machines, parsed.num_processes, parsed.main_process_ip) == (
        1,
        2,
        8,
        "node-a",
    )
    assert "#SBATCH --mem=0" in list_builtin_files()["accelerate/job"].read_text()
    assert parsed.config_file == str(list_builtin_files()["accelerate/nodes"])
    assert (parsed.module, parsed.training_script_args) == (True, ["train", "family/hau", "data.train=my $corpus"])
