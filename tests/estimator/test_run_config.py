import json
import socket

import pytest

import torchest as te
from tests.support.reference import each_case
from torchest.distribute import MirroredStrategy

# Where torchest differs from TensorFlow on purpose, this is what it answers instead.
LONE = {"task_type": "worker", "task_id": 0, "is_chief": True}
DIFFERENT = {
    # Empty means unset.
    "empty_string": LONE,
    "whitespace": LONE,
    # A task without a cluster, or a cluster without a task, builds.
    "no_cluster_worker_1": {"task_id": 1, "is_chief": False},
    "no_cluster_chief_0": {"task_type": "chief", "is_chief": True},
    "no_cluster_evaluator_0": {"task_type": "evaluator", "is_chief": False},
    "no_cluster_master_0": {"task_type": "master", "is_chief": True},
    "missing_task": {"num_worker_replicas": 4},
    # Role names are case-insensitive.
    "full_Worker_0": {"task_type": "worker", "is_chief": False, "global_id_in_cluster": 1},
    # Without a chief, worker 0 is the chief.
    "workers_only_0": {**LONE, "num_worker_replicas": 2},
    "workers_only_1": {"task_id": 1, "is_chief": False, "global_id_in_cluster": 1},
    "workers_ps_no_chief": {"task_type": "ps", "is_chief": False, "num_ps_replicas": 1},
    "workers_evaluator": {"task_type": "evaluator", "is_chief": False},
    "empty_chief_list": LONE,
    # Tasks report their true identity, also when there is a strategy.
    "workers_only_0_distribute": {**LONE, "num_worker_replicas": 2},
    "workers_only_1_distribute": {"task_id": 1, "is_chief": False},
    "workers_ps_no_chief_distribute": {"task_type": "ps", "is_chief": False},
    "workers_evaluator_distribute": {"task_type": "evaluator", "is_chief": False},
    "missing_task_distribute": {"num_worker_replicas": 4, "num_ps_replicas": 2},
    "full_chief_distribute": {"task_type": "chief", "num_worker_replicas": 4},
    "full_worker_distribute": {"task_id": 1, "is_chief": False, "global_id_in_cluster": 2},
    "sagemaker_style_mirrored": {"task_id": 1, "is_chief": False},
    "out_of_range_distribute": ValueError,
    # RunConfig takes only the arguments that mean something here.
    "init:protocol='grpc'": ValueError,
    # TensorFlow fails by accident, while it looks the address up.
    "dict_job_sparse_hole": ValueError,
}
ERRORS = {"TypeError": TypeError}  # JSONDecodeError and the like are ValueErrors here
TENSORFLOW_ONLY = {
    "device_filters",
    "protocol",
    "experimental_max_worker_delay_secs",
    "session_creation_timeout_secs",
    "checkpoint_save_graph_def",
    "original_unchanged",
}


def build(case):
    strategy = {"train_distribute": MirroredStrategy()} if case.get("train_distribute") else {}
    config = te.RunConfig(**case["kwargs"], **strategy)
    if case["kind"] != "replace":
        return config
    before = repr(config)
    replaced = config.replace(**case["replace"])
    assert repr(config) == before
    return replaced


@each_case("run_config")
def test_answers_as_tensorflow_does(case, monkeypatch):
    if case.get("tf_config") is not None:
        monkeypatch.setenv("TF_CONFIG", case["tf_config"])
    recorded = case.get("expect") or ERRORS.get(case["error"], ValueError)
    expected = DIFFERENT.get(case["id"], recorded)
    if isinstance(expected, type):
        with pytest.raises(expected) as raised:
            build(case)
        assert isinstance(raised.value, te.TorchestError)
        return
    config = build(case)
    if "coordinator_mode" in case.get("expect", {}):
        assert config.coordinator_mode == case["expect"]["coordinator_mode"]
    for name in expected.keys() - TENSORFLOW_ONLY:
        value, wanted = getattr(config, name), expected[name]
        if name == "cluster_spec":
            value = json.loads(json.dumps(value.as_dict()))
        assert value == (wanted.removeprefix("grpc://") if name == "master" else wanted), name


def tf_config(cluster, type=None, index=0, key="cluster"):
    return json.dumps({key: cluster, **({"task": {"type": type, "index": index}} if type else {})})


def set_tf_config(monkeypatch, *arguments):
    monkeypatch.setenv("TF_CONFIG", tf_config(*arguments))


def test_the_coordinator_needs_a_training_strategy_and_a_cluster_without_a_master(monkeypatch):
    training = te.DistributeConfig(train_distribute=MirroredStrategy(num_gpus=2))
    evaluating = te.DistributeConfig(eval_distribute=MirroredStrategy(num_gpus=2))
    assert te.RunConfig().coordinator_mode is None
    assert te.RunConfig(experimental_distribute=training).coordinator_mode is None

    set_tf_config(monkeypatch, {"chief": ["a"]}, "chief")
    assert te.RunConfig().coordinator_mode is None
    assert te.RunConfig(experimental_distribute=evaluating).coordinator_mode is None
    config = te.RunConfig(experimental_distribute=training)
    assert config.coordinator_mode is te.CoordinatorMode.INDEPENDENT_WORKER
    assert config.train_distribute is training.train_distribute

    set_tf_config(monkeypatch, {"master": ["a"]}, "master")
    assert te.RunConfig(experimental_distribute=training).coordinator_mode is None

    set_tf_config(monkeypatch, {"chief": ["a"]})
    assert te.RunConfig(experimental_distribute=training).cluster_spec.jobs == ["chief"]


def test_a_remote_cluster_makes_a_standalone_client():
    remote = te.DistributeConfig(remote_cluster={"chief": ["a"]})
    config = te.RunConfig(train_distribute=MirroredStrategy(), experimental_distribute=remote)
    assert config.coordinator_mode is te.CoordinatorMode.STANDALONE_CLIENT


@pytest.mark.parametrize("name", ["train_distribute", "eval_distribute"])
def test_a_strategy_given_twice_is_refused(name):
    twice = te.DistributeConfig(**{name: MirroredStrategy()})
    with pytest.raises(ValueError, match=f"{name} is given both"):
        te.RunConfig(**{name: MirroredStrategy()}, experimental_distribute=twice)


def test_each_torchrun_rank_is_a_worker(monkeypatch):
    for name, value in {"RANK": "3", "WORLD_SIZE": "4", "LOCAL_RANK": "1"}.items():
        monkeypatch.setenv(name, value)
    config = te.RunConfig()
    assert (config.task_type, config.task_id, config.is_chief) == ("worker", 3, False)
    assert config.num_worker_replicas == 4


def test_under_both_launchers_a_task_is_a_node_and_only_its_first_process_leads(monkeypatch):
    set_tf_config(monkeypatch, {"chief": ["a:1"], "worker": ["b:1"]}, "chief")
    for name, value in {"RANK": "1", "WORLD_SIZE": "2", "LOCAL_RANK": "1"}.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "2")
    config = te.RunConfig()
    assert (config.task_type, config.is_chief) == ("chief", False)
    assert MirroredStrategy().num_replicas_in_sync == 4


@pytest.mark.parametrize("key", ["cluster", "sparseCluster"])
def test_kubeflows_dynamic_server_keeps_its_index(monkeypatch, key):
    set_tf_config(monkeypatch, {"worker": {}, "ps": ["own.invalid:1"]}, "ps", 2, key)
    config = te.RunConfig()
    assert (config.task_type, config.task_id, config.master) == ("ps", 2, "own.invalid:1")


@pytest.mark.parametrize(
    ("environment", "message"),
    [
        ({"TF_CONFIG": '{"task": {"type": "worker", "index": 1}}'}, "no cluster"),
        ({"TF_CONFIG": '{"cluster": {"worker": ["a:1"]}}'}, "which task this is"),
        (
            {"TF_CONFIG": tf_config({"worker": {}, "ps": None}, "chief")},
            "without addresses",
        ),
        (
            {"TF_CONFIG": tf_config({"worker": {1: "a:1"}}, "worker", 1)},
            "no address for worker:0",
        ),
        (
            {"TF_CONFIG": tf_config({"worker": ["a", "b"]}, "worker", 1)},
            "must be host:port",
        ),
        ({"PET_NNODES": "2"}, "Make torchrun the command"),
        ({"RANK": "1", "WORLD_SIZE": "2"}, "MASTER_ADDR"),
        (
            {
                "RANK": "1",
                "WORLD_SIZE": "8",
                "PET_NNODES": "2",
                "MASTER_ADDR": "a",
                "MASTER_PORT": "1",
            },
            "2 pods of one process",
        ),
    ],
)
def test_what_cannot_run_builds_and_says_why_when_training_starts(
    monkeypatch, tmp_path, environment, message
):
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(socket, "socket", None)  # so that no made-up host is ever dialled
    monkeypatch.setattr("torchest.cluster.launch.launchers._Operator.hold_port", lambda *_: None)
    estimator = te.Estimator(lambda features: None, tmp_path)
    with pytest.raises(te.ConfigError, match=message):
        estimator.train(list)


def test_a_config_is_read_only_and_names_the_nearest_setting():
    with pytest.raises(AttributeError, match="replace"):
        te.RunConfig().precision = "bf16"
    with pytest.raises(TypeError, match="Did you mean 'micro_batch_size'"):
        te.RunConfig(microbatch_size=2)
    with pytest.raises(ValueError, match="Did you mean 'bf16'"):
        te.RunConfig(precision="bfl6")
