"""A real cluster of two nodes on loopback."""

import shutil
import socket
import subprocess
import sys
import time
from contextlib import closing

import pytest
import ray
from ray.cluster_utils import Cluster

import packer
from packer.workers import Workers
from tests.promises.record import RELEASED
from tests.read.files.support import parquet, written
from tests.support import COMMAND, SAMPLES, cli, contents

NODE = {"node_ip_address": "127.0.0.1", "object_store_memory": 200 << 20}


@pytest.fixture(scope="module")
def cluster():
    cluster = Cluster(initialize_head=True, head_node_args={"num_cpus": 1, "include_dashboard": False, **NODE})
    cluster.add_node(num_cpus=1, **NODE)
    cluster.wait_for_nodes()
    yield cluster
    cluster.shutdown()


@pytest.fixture(scope="module")
def local(tmp_path_factory):
    folder = tmp_path_factory.mktemp("local")
    (folder / "big.jsonl").write_bytes((SAMPLES / "moss.jsonl").read_bytes() * 150)
    cli("tokenize", folder / "big.jsonl", cwd=folder)
    cli("balance", "--dp", 4, cwd=folder)
    return folder


def test_the_bytes_equal_a_local_runs(cluster, local, tmp_path):
    cli("tokenize", local / "big.jsonl", "--ray", cluster.address, cwd=tmp_path)
    cli("balance", "--dp", 4, "--ray", cluster.address, cwd=tmp_path)
    assert contents(tmp_path / "packed") == contents(local / "packed")


def test_a_build_gives_the_same_bytes_too(cluster, tmp_path, monkeypatch):
    monkeypatch.setenv("PACKER_CACHE", str(tmp_path / "cache"))
    cli("build", SAMPLES / "recipe.yaml", "--ray", cluster.address, cwd=tmp_path)
    shutil.rmtree(tmp_path / "cache" / "builds")
    cli("build", SAMPLES / "recipe.yaml", "--out", "local", cwd=tmp_path)
    assert contents(tmp_path / "packed") == contents(tmp_path / "local")


def test_tables_give_the_same_bytes_too(cluster, tmp_path):
    written(tmp_path / "in/a.parquet", parquet([{"prompt": "Q", "answer": "A"}]))
    written(tmp_path / "in/b.csv", "prompt,answer\nR,B\n")
    cli("tokenize", "in", "--ray", cluster.address, cwd=tmp_path)
    cli("tokenize", "in", "--out", "local", cwd=tmp_path)
    assert contents(tmp_path / "packed") == contents(tmp_path / "local")


def test_an_invalid_record_is_one_clear_error(cluster, tmp_path):
    (tmp_path / "bad.jsonl").write_text("{broken\n")
    errors = cli("tokenize", "bad.jsonl", "--ray", cluster.address, cwd=tmp_path, status=1).stderr
    assert "error: bad.jsonl:1: is not valid JSON" in errors and "--skip-invalid" in errors


def test_the_dock_serves_several_consumer_tasks_as_an_actor(cluster):
    @ray.remote(num_cpus=0)
    def consume(dock, name):
        taken = []
        while not ray.get(dock.all_consumed.remote(name)):
            if batch := ray.get(dock.get_experience.remote(name, ["value"], 4)):
                taken += zip(batch[1], batch[0]["value"], strict=True)
        return taken

    with ray.init(cluster.address):
        dock = ray.remote(packer.TransferDock).remote(16, 4, ["reward", "train"])
        tasks = [consume.remote(dock, name) for name in ("reward", "reward", "train", "train")]
        for first in range(0, 64, 8):
            indexes = list(range(first, first + 8))
            ray.get(dock.put_experience.remote({"value": [10 * index for index in indexes]}, indexes))
        taken = ray.get(tasks, timeout=120)
    assert sorted(taken[0] + taken[1]) == sorted(taken[2] + taken[3]) == [(index, 10 * index) for index in range(64)]


def test_the_bytes_are_the_same_when_a_node_is_killed_midway(cluster, local, tmp_path):
    (node,) = cluster.worker_nodes
    command = [*COMMAND, "tokenize", local / "big.jsonl", "--ray", cluster.address]
    with subprocess.Popen(command, cwd=tmp_path, stderr=subprocess.PIPE, text=True) as run:
        while len(list(tmp_path.glob("packed/.packer-work/*/saved/*.json"))) < 6:
            assert run.poll() is None, run.stderr.read()
            time.sleep(0.01)
        cluster.remove_node(node, allow_graceful=False)
        assert not (tmp_path / "packed" / "tokens").exists()
        errors = run.communicate(timeout=300)[1]
    assert run.returncode == 0, errors
    assert contents(tmp_path / "packed/tokens") == contents(local / "packed/tokens")


def test_ray_local_starts_its_own_cluster(tmp_path):
    cli("tokenize", SAMPLES / "chat.jsonl", "--ray", "local", "--out", tmp_path / "ray")
    packer.tokenize(SAMPLES / "chat.jsonl", out=tmp_path / "pool")
    assert contents(tmp_path / "ray") == contents(tmp_path / "pool")


def test_an_address_where_nothing_listens_is_refused_at_once(tmp_path):
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{unheard.getsockname()[1]}"
        errors = cli("tokenize", SAMPLES / "chat.jsonl", "--ray", address, cwd=tmp_path, status=1).stderr
    assert f"cannot reach Ray at {address}" in errors


def wait_for_cores(count):
    deadline = time.monotonic() + 120
    while ray.cluster_resources()["CPU"] != count:
        assert time.monotonic() < deadline, ray.cluster_resources()
        time.sleep(0.1)


def test_the_tasks_in_flight_follow_the_cluster_as_it_grows(cluster):
    sent, ahead = [], []
    with ray.init(cluster.address), Workers(None, cluster.address) as workers:
        cores = len(cluster.list_all_nodes())
        wait_for_cores(cores)  # Ray takes a while to miss the node that another test killed
        for result in workers.run(lambda number: number, (sent.append(n) or n for n in range(30))):
            ahead.append(len(sent) - result)
            if result == 5:
                node = cluster.add_node(num_cpus=2, **NODE)
                wait_for_cores(cores + 2)
        cluster.remove_node(node)
    assert len(ahead) == 30 and (max(ahead[:6]), max(ahead[6:])) == (3 * cores, 3 * (cores + 2))


def test_a_run_that_was_given_up_leaves_no_task_on_the_cluster(cluster):
    with ray.init(cluster.address), Workers(None, cluster.address) as workers:
        with closing(workers.run(lambda seconds: time.sleep(seconds), [0] + [60] * 20)) as results:
            next(results)
            time.sleep(2)  # Ray can miss a task that is cancelled as it starts
        assert ray.get(ray.remote(lambda: 1).remote(), timeout=50) == 1  # every core would still be asleep


def test_rays_workers_import_nothing_from_the_current_folder(cluster, tmp_path):
    folder = shutil.copytree(RELEASED / "groups", tmp_path / "downloaded")
    (folder / "xxhash.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    script = [sys.executable, "-P", "-m", "packer"]  # like the `packer` script, with no current folder on its path
    subprocess.run([*script, "balance", ".", "--dp", "2", "--ray", cluster.address], cwd=folder, check=True)
    assert not (tmp_path / "ran").exists()
