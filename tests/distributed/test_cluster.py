import json
import socket

import pytest

from stepwell import distributed, v1
from stepwell.distributed._launch import placement
from stepwell.errors import ClusterError
from tests.oracle import ANSWERS
from tests.oracle.cluster_cases import CLUSTERS, answers

RECORDED = json.loads((ANSWERS / "clusters.json").read_text())
CLUSTER = {"worker": ["a:1", "b:2"], "ps": ["c:3"]}


@pytest.mark.parametrize(("cluster", "theirs"), [*zip(CLUSTERS, RECORDED["clusters"], strict=True)])
def test_cluster_spec_answers_as_tensorflows_does(cluster, theirs):
    assert answers(v1, cluster) == theirs


def test_both_faces_have_one_class():
    assert v1.ClusterSpec is distributed.ClusterSpec


def test_a_server_def_keeps_the_settings_that_it_does_not_know():
    server = v1.ServerDef.FromString(bytes.fromhex(RECORDED["server"]))
    assert server.default_session_config.intra_op_parallelism_threads == 3
    assert server.SerializeToString().hex() == RECORDED["server"]


@pytest.mark.parametrize(
    ("cluster", "task", "expected"),
    [
        (CLUSTER, dict(type="worker", index=0), ("worker", 0, True)),
        (CLUSTER, dict(type="worker", index="1"), ("worker", 1, False)),
        (CLUSTER, dict(type="ps"), ("ps", 0, False)),
        (CLUSTER, dict(type="evaluator", index=0), ("evaluator", 0, False)),
        ({**CLUSTER, "chief": ["d:4"]}, dict(type="worker", index=0), ("worker", 0, False)),
        ({**CLUSTER, "master": ["d:4"]}, dict(type="master", index=0), ("master", 0, True)),
        ({"worker": {"0": "a:1", "5": "b:2"}}, dict(index=5), ("worker", 5, False)),
    ],
)
def test_tf_config_gives_a_place(monkeypatch, cluster, task, expected):
    monkeypatch.setenv("TF_CONFIG", json.dumps(dict(cluster=cluster, task=task)))
    place = placement.from_tf_config()
    assert (place.job, place.task, place.is_chief) == expected


@pytest.mark.parametrize(
    ("config", "complaint"),
    [
        ("{'cluster': 1}", "double quotes"),
        ([], "must be JSON objects"),
        (dict(task=dict(type="worker", index=1)), "no 'cluster'"),
        (dict(cluster=CLUSTER), "which job"),
        (dict(cluster=CLUSTER, task=dict(type="worker")), "which task"),
        (dict(cluster=CLUSTER, task=dict(type="chief", index=0)), "No such job"),
        (dict(cluster=CLUSTER, task=dict(type="ps", index=1)), "No task with index 1"),
        (dict(cluster={"workers": ["a:1"]}), "got 'workers'"),
        (dict(cluster={"worker": ["a"]}), "'host:port', got 'a'"),
        (dict(cluster={"chief": ["a:1"], "master": ["b:1"]}), "one 'chief' or 'master'"),
    ],
)
def test_a_faulty_tf_config_is_explained(monkeypatch, config, complaint):
    monkeypatch.setenv("TF_CONFIG", config if isinstance(config, str) else json.dumps(config))
    with pytest.raises(ValueError, match=f"TF_CONFIG cannot be used.*{complaint}"):
        placement.from_tf_config()


def test_addresses_and_interfaces():
    assert placement.host_and_port("[::1]:80") == ("::1", 80)
    loopback = socket.if_indextoname(1)
    assert {placement.interface_for(host) for host in ("localhost", "127.0.1.1")} == {loopback}
    with pytest.raises(ClusterError, match=r"no way to the host 'a\.\.b'"):
        placement.interface_for("a..b")
