"""Real slices, nodes and platforms, as stand-ins that open no connection."""

import importlib.util
import os
from dataclasses import dataclass
from itertools import product

import jax
import numpy as np
import pytest
from jax._src.clusters import cloud_tpu_cluster, cluster

import utils
from plaintrain.settings import HostsConfig
from plaintrain.system import hosts


@dataclass(frozen=True)
class Device:
    id: int
    platform: str
    device_kind: str
    slice_index: int
    coords: tuple = ()
    core_on_chip: int = 0
    process_index: int = 0


def tpus(kind, shape, slices=1, cores=1):
    places = product(range(slices), np.ndindex(shape[::-1]), range(cores))
    return [Device(n, "tpu", kind, s, at[::-1], core) for n, (s, at, core) in enumerate(places)]


def gpus(*nodes):
    return [
        Device(8 * card + node, "gpu", "NVIDIA H100", node)
        for node, count in enumerate(nodes)
        for card in range(count)
    ]


TOPOLOGIES = {
    "v3-8": tpus("TPU v3", (2, 2, 1), cores=2),
    "v3-32": tpus("TPU v3", (4, 4, 1), cores=2),
    "v4-8": tpus("TPU v4", (2, 2, 1)),
    "v4-32": tpus("TPU v4", (2, 2, 4)),
    "v4-128": tpus("TPU v4", (4, 4, 4)),
    "v5e-8": tpus("TPU v5 lite", (2, 4, 1)),
    "v5e-16": tpus("TPU v5 lite", (4, 4, 1)),
    "v5e-256": tpus("TPU v5 lite", (16, 16, 1)),
    "v5p-32": tpus("TPU v5", (2, 2, 4)),
    "v5p-384": tpus("TPU v5", (4, 4, 12)),
    "v6e-8": tpus("TPU v6 lite", (2, 4, 1)),
    "v6e-16": tpus("TPU v6 lite", (4, 4, 1)),
    "tpu7x-16": tpus("TPU7x", (2, 2, 2), cores=2),
    "2 x v5e-16": tpus("TPU v5 lite", (4, 4, 1), slices=2),
    "3 x v4-16": tpus("TPU v4", (2, 2, 2), slices=3),
    "4 x v6e-8": tpus("TPU v6 lite", (2, 4, 1), slices=4),
    "2 nodes": gpus(8, 8),
    "3 nodes": gpus(4, 4, 4),
}


@pytest.mark.parametrize("name", TOPOLOGIES)
def test_every_legal_mesh_has_each_device_once_and_crosses_slices_by_data(name):
    devices = TOPOLOGIES[name]
    in_a_slice = sum(device.slice_index == 0 for device in devices)
    divisors = [n for n in range(1, len(devices) + 1) if len(devices) % n == 0]
    for fsdp, seq in product([0, *divisors], divisors[:5]):
        if len(devices) % (seq * (fsdp or 1)):
            continue
        mesh = utils.make_mesh(devices, fsdp=fsdp, seq=seq)
        assert (mesh.shape["fsdp"], mesh.shape["seq"]) == (fsdp or len(devices) // seq, seq)
        assert sorted(device.id for device in mesh.devices.flat) == sorted(d.id for d in devices)
        slices = np.vectorize(lambda device: device.slice_index)(mesh.devices)
        if in_a_slice % (mesh.shape["fsdp"] * seq) == 0:
            assert (slices == slices[:, :1, :1]).all(), (fsdp, seq)
        if in_a_slice % seq == 0:
            assert (slices == slices[:, :, :1]).all(), (fsdp, seq)


def test_nodes_need_not_have_as_many_cards():
    assert utils.make_mesh(gpus(3, 5), fsdp=0).size == 8


@pytest.fixture
def on_a_tpu_vm(monkeypatch):
    """Return the calls that would have joined other hosts. The metadata server is a dict."""
    calls = []
    monkeypatch.setattr(os, "environ", {})
    monkeypatch.setattr(hosts, "tpu_chips", lambda: 4)
    monkeypatch.setattr(hosts.xla_bridge, "backends_are_initialized", lambda: False)
    monkeypatch.setattr(hosts.signal, "signal", lambda *_: None)
    monkeypatch.setattr(importlib.util, "find_spec", lambda _: True)
    monkeypatch.setattr(jax.distributed, "initialize", lambda **options: calls.append(options))
    for module in cloud_tpu_cluster, cluster:
        monkeypatch.setattr(module, "running_in_cloud_tpu_vm", True)
    monkeypatch.setattr(cloud_tpu_cluster.BaseTpuCluster, "wait_for_coordinator", lambda *_: None)

    def get_metadata(key):
        endpoints = os.environ.get("ENDPOINTS")
        values = {"tpu-env": "", "agent-worker-number": "0", "worker-network-endpoints": endpoints}
        return values[key], 200 if endpoints else 404

    monkeypatch.setattr(cloud_tpu_cluster, "get_metadata", get_metadata)
    return calls


SLURM = {"SLURM_JOB_ID": "1", "SLURM_STEP_NODELIST": "node[3-4]", "SLURM_NTASKS": "2"}
SLURM |= {"SLURM_PROCID": "0", "SLURM_LOCALID": "0"}


@pytest.mark.parametrize(
    ("env", "coordinator"),
    [
        ({"TPU_PROCESS_ADDRESSES": "local", "TPU_SKIP_MDS_QUERY": "1"}, None),
        ({"TPU_WORKER_HOSTNAMES": "localhost"}, None),
        ({"ENDPOINTS": "x:y:a"}, None),
        ({"TPU_SKIP_MDS_QUERY": "1"}, None),
        ({"TPU_WORKER_HOSTNAMES": "a,b"}, "a:7000"),
        ({"TPU_WORKER_HOSTNAMES": "a", "MEGASCALE_NUM_SLICES": "2"}, "a:7000"),
        ({"ENDPOINTS": "x:y:a,x:y:b"}, "a:7000"),
        (SLURM, "node3:7000"),
    ],
    ids=["kaggle", "gke", "one vm", "unknown", "gke pod", "slices", "pod", "slurm"],
)
def test_one_host_opens_no_port_and_several_bind_only_the_coordinators_address(
    on_a_tpu_vm, env, coordinator
):
    os.environ.update(env, TPU_WORKER_ID="0", JAX_COORDINATOR_PORT="7000")
    hosts.connect(HostsConfig())
    assert len(on_a_tpu_vm) == bool(coordinator) and "TPU_HOST_BOUNDS" not in os.environ
    for call in on_a_tpu_vm:
        assert call["coordinator_address"] == call["coordinator_bind_address"] == coordinator
        assert (call["num_processes"], call["process_id"]) == (2, 0)
        assert "heartbeat_timeout_seconds" not in call


def test_a_named_coordinator_binds_its_own_address_unless_the_user_sets_another(on_a_tpu_vm):
    cfg = HostsConfig(coordinator="a:7000", count=2, index=0)
    hosts.connect(cfg)
    os.environ["JAX_COORDINATOR_BIND_ADDRESS"] = "b:7000"
    hosts.connect(cfg)
    assert [call["coordinator_bind_address"] for call in on_a_tpu_vm] == ["a:7000", "b:7000"]


def test_a_coordinator_whose_name_means_loopback_warns(on_a_tpu_vm, monkeypatch, capsys):
    monkeypatch.setattr(hosts.socket, "gethostname", lambda: "node3.cluster")
    monkeypatch.setattr(hosts.socket, "gethostbyname", lambda _: "127.0.1.1")
    hosts.connect(HostsConfig(coordinator="node3:7000", count=2, index=0))
    assert "JAX_COORDINATOR_BIND_ADDRESS=0.0.0.0:7000" in capsys.readouterr().err


def test_a_count_of_one_tells_the_tpu_library_too_that_the_host_is_alone(on_a_tpu_vm):
    os.environ.update(
        TPU_PROCESS_BOUNDS="2,2,1", TPU_PROCESS_ADDRESSES="a:1,b:1", TPU_WORKER_ID="3"
    )
    hosts.connect(HostsConfig(count=1))
    assert not on_a_tpu_vm and "TPU_PROCESS_ADDRESSES" not in os.environ
    assert os.environ["TPU_PROCESS_BOUNDS"] == os.environ["TPU_HOST_BOUNDS"] == "1,1,1"
    assert (os.environ["TPU_CHIPS_PER_PROCESS_BOUNDS"], os.environ["TPU_WORKER_ID"]) == (
        "2,2,1",
        "0",
    )
