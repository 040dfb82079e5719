"""Real processes: Ray, signals, the network, and an installed wheel."""

import ipaddress
import json
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import time
import uuid
import zipfile

import numpy as np
import pytest
from helpers import REPOSITORY, SMALL_FLAGS, python, survivors

from fedrobust import FedRobustError, load_model
from fedrobust.simulation.run import simulate

PLUGINS = """
import os, pathlib, time
import numpy as np, ray

def count_threads(rows):
    import threadpoolctl, torch
    counts = {torch.get_num_threads(), *(pool["num_threads"] for pool in threadpoolctl.threadpool_info())}
    pathlib.Path(__file__).with_name("threads").write_text(str(max(counts)))
    return rows

def negate_some(rows, *, honest, count: int = 1):
    assert len(count_threads(honest)) == 3
    here = pathlib.Path(__file__).parent
    (here / f"node_{ray.get_runtime_context().get_node_id()}").touch()
    for _ in range(600):  # hold this worker, so that the second attacker gets the other
        time.sleep(0.1 * (len(list(here.glob("node_*"))) < 2))
    return np.concatenate([-rows[:count], rows[count:]])

def first_rows(banks, *, f, each: int):
    return np.concatenate([bank[: each + f] for bank in banks])

def die(rows):
    os.kill(os.getpid(), 9)

def hang(rows):
    pathlib.Path("hanging").touch()
    time.sleep(900)
"""
CLUSTER = """
import os
from fedrobust.compat import names, offline, ray_start
offline.switch_off()
from ray.cluster_utils import Cluster

os.environ["RAY_worker_niceness"] = "0"  # or other tests starve its workers
with names.replaced(ray_start.API_SERVER, lambda *_, **__: None):
    cluster = Cluster()
    try:
        for _ in range(2):
            cluster.add_node(num_cpus=1, resources={"TPU": 0}, include_dashboard=False)
        print(cluster.address, flush=True)
        input()
        print(sum(node.remaining_processes_alive() for node in cluster.list_all_nodes()), "nodes are still up")
    finally:
        cluster.shutdown()
"""


@pytest.fixture
def all_threads(monkeypatch):
    """As in a user's shell, and not under `make`."""
    for name in ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS"):
        monkeypatch.delenv(name, raising=False)


@pytest.fixture
def start(parts, weights, tmp_path):
    """Starts `simulate` beside a module of plug-ins. Afterwards none of its processes may be left."""
    (tmp_path / "mine.py").write_text(PLUGINS)
    mark = uuid.uuid4().hex

    def start(*settings, prefix=()):
        flags = ["--config", "fedavg_iid_config", "--data_root", parts, "--output_dir", "out", *SMALL_FLAGS, *settings]
        return subprocess.Popen(
            [*prefix, sys.executable, "-m", "fedrobust.simulate", *map(str, flags)],
            cwd=tmp_path,
            env={k: v for k, v in os.environ.items() if not k.startswith(("FLWR_", "RAY_"))}
            | {"TEST_MARK": mark, "RAY_ADDRESS": "127.0.0.1:1"},
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            start_new_session=True,
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.default_int_handler),
        )

    yield start
    assert not survivors(mark, 10)


@pytest.mark.slow
def test_a_run_with_only_loopback_tries_no_outside_address(start, run, tmp_path):
    isolate = ["unshare", "--map-root-user", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
    if not all(map(shutil.which, ("unshare", "ip", "strace"))) or subprocess.run([*isolate, "true"]).returncode:
        pytest.skip("needs unshare, ip, strace and the right to make a network namespace")
    trace = [
        "strace",
        "-f",
        "--seccomp-bpf",
        "-qq",
        "-o",
        "trace",
        "-e",
        "trace=connect,bind,sendto,sendmsg,sendmmsg",
        "-s0",
    ]
    process = start("federated.num_rounds=2", prefix=[*isolate, *trace])
    printed, progress = process.communicate(timeout=400)
    assert process.returncode == 0, progress

    calls = (tmp_path / "trace").read_text()
    addresses = set(re.findall(r'(?:inet_addr\(|inet_pton\(AF_INET6, )"([^"]+)"', calls))
    assert addresses and all(ipaddress.ip_address(a.removeprefix("::ffff:")).is_loopback for a in addresses), addresses
    assert "htons(53)" not in calls

    assert "How many defects pass?" in printed and "search on faiss-cpu" in progress
    assert "plate: sites are training: started" in progress and "plate: sites are training: done" in progress
    assert not re.search(r"[\x00-\x09\x0b-\x1f]|INFO|DEPRECATED|Warning", printed + progress)
    run(output__dir=tmp_path / "local", federated__num_rounds=2)
    on_ray, local = (load_model(tmp_path / name / "plate").shared for name in ("out", "local"))
    np.testing.assert_allclose(on_ray.rows, local.rows, atol=1e-4)


@pytest.mark.slow
def test_a_cluster_of_two_nodes_is_joined_and_runs_plug_ins_on_both(start, all_threads, tmp_path):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", CLUSTER], cwd=tmp_path, **pipes) as cluster:
        address = cluster.stdout.readline().strip()
        attack = ["attack.type=mine:negate_some", "attack.params.count=2", "attack.malicious_fraction=0.4"]
        rule = ["aggregation.strategy=mine:first_rows", "aggregation.params.each=6"]
        process = start(*attack, *rule, f"training.ray_address={address}")
        assert process.wait(300) == 0, process.stderr.read()
        assert cluster.communicate("\n")[0] == "2 nodes are still up\n"
    rows = load_model(tmp_path / "out/plate").shared.rows
    assert len(rows) == 5 * 7 and np.flatnonzero(rows.sum(1) < 0).tolist() == [0, 1, 7, 8]
    assert len(list(tmp_path.glob("node_*"))) == 2 and (tmp_path / "threads").read_text() == "1"


@pytest.mark.slow
@pytest.mark.parametrize("workers", [1, 2])
def test_a_worker_keeps_to_its_share_of_the_cores(start, all_threads, tmp_path, workers):
    process = start("attack.type=mine:count_threads", f"training.ray_workers={workers}")
    assert process.wait(300) == 0, process.stderr.read()
    assert int((tmp_path / "threads").read_text()) == max(1, len(os.sched_getaffinity(0)) // workers)


def test_an_address_where_no_ray_answers_is_named(make_config):
    with socket.socket() as ours:
        ours.bind(("127.0.0.1", 0))
        with pytest.raises(FedRobustError, match=r"training\.ray_address: no Ray answers"):
            simulate(make_config(training__ray_address=f"127.0.0.1:{ours.getsockname()[1]}"))


@pytest.mark.slow
def test_a_secure_sum_runs_on_ray(start, tmp_path):
    process = start("differential_privacy={epsilon: 100, noise: shared}")
    assert process.wait(400) == 0, process.stderr.read()
    report, sites = (
        json.loads((tmp_path / f"out/plate/{n}.json").read_text()) for n in ("privacy_report", "client_stats")
    )
    assert report["noisy_count"] == pytest.approx(sum(site["images"] for site in sites["clients"].values()), abs=4)


@pytest.mark.slow
def test_a_dead_worker_ends_the_run(start, tmp_path):
    process = start("attack.type=mine:die", "training.ray_workers=1")
    error = process.communicate(timeout=300)[1]
    assert process.returncode == 1 and "a Ray worker died" in error and not (tmp_path / "out/summary.json").exists()


@pytest.mark.slow
def test_a_site_that_never_answers_is_named_and_the_run_ends(start, tmp_path):
    process = start("attack.type=mine:hang", "federated.round_timeout=35", "training.ray_workers=2")
    error = process.communicate(timeout=300)[1]
    assert process.returncode == 0 and "site 0 is dropped: it did not answer" in error, error


@pytest.mark.slow
@pytest.mark.parametrize(
    "send",
    [
        pytest.param(lambda pid: os.killpg(pid, signal.SIGINT), id="Ctrl-C"),
        pytest.param(lambda pid: os.kill(pid, signal.SIGTERM), id="SIGTERM"),
    ],
)
def test_one_interrupt_stops_everything(start, tmp_path, send):
    process = start("attack.type=mine:hang", "training.ray_workers=1")
    while not (tmp_path / "hanging").exists():
        assert process.poll() is None, process.stderr.read()
        time.sleep(0.1)
    send(process.pid)
    error = process.communicate(timeout=60)[1]
    assert (
        process.returncode == 130 and "Traceback" not in error and not (tmp_path / "out/.fedrobust-partial").exists()
    ), error


@pytest.mark.slow
def test_a_clone_with_no_links_builds_a_whole_wheel_that_claims_one_name(tmp_path):
    """Git with core.symlinks=false writes each link as a text file that holds its target."""
    junk = shutil.ignore_patterns(".*", "outputs", "build", "dist", "*.egg-info", "__pycache__")
    source = shutil.copytree(REPOSITORY, tmp_path / "source", symlinks=True, ignore=junk)
    for link in [path for path in source.rglob("*") if path.is_symlink()]:
        target = str(link.readlink())
        link.unlink()
        link.write_text(target)
    assert all((source / name).read_text() == f"fedrobust/{name}" for name in ("clients", "configs", "strategies"))
    built = python("-m", "build", "--no-isolation", "--outdir", tmp_path, tmp_path / "source")
    assert built.returncode == 0, built.stderr
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        assert {name.split("/")[0].split("-")[0] for name in wheel.namelist()} == {"fedrobust"}
        ours = (path for path in (source / "fedrobust").rglob("*") if path.is_file())
        assert {path.relative_to(source).as_posix() for path in ours} <= set(wheel.namelist())
        wheel.extractall(tmp_path / "site")
    (tmp_path / "strategies.py").write_text("raise SystemExit('the wrong strategies')")
    code = "import fedrobust.cli as c, fedrobust.clients as k; print(k.__file__); "
    code += "c.main('simulate --config configs/demo.yaml --dry_run'.split())"
    result = python("-c", code, cwd=tmp_path, env=os.environ | {"PYTHONPATH": str(tmp_path / "site")})
    assert result.stdout.startswith(str(tmp_path / "site")) and "synthetic" in result.stdout, result.stderr
