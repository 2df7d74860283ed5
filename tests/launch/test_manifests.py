"""The Kubernetes manifests, against what Kubeflow's controllers and torchest expect of them."""

import json
import shlex
from pathlib import Path

import pytest
from click.testing import CliRunner
from ruamel.yaml import YAML

import torchest as te
from torchest.cli.main import main

ROOT = Path(__file__).parents[2]
FOLDER = ROOT / "launch" / "kubernetes"

OPERATORS = {
    "TFJob": {
        "spec": {"runPolicy", "successPolicy", "tfReplicaSpecs", "enableDynamicWorker"},
        "roles": {"Chief", "Master", "Worker", "PS", "Evaluator"},
        "container": "tensorflow",
        "port": {"name": "tfjob-port", "containerPort": 2222},
    },
    "PyTorchJob": {
        "spec": {"runPolicy", "elasticPolicy", "pytorchReplicaSpecs", "nprocPerNode"},
        "roles": {"Master", "Worker"},
        "container": "pytorch",
        "port": {"name": "pytorchjob-port", "containerPort": 23456},
    },
}
RUN_POLICY = {"cleanPodPolicy", "ttlSecondsAfterFinished", "activeDeadlineSeconds", "backoffLimit"}
RUN_POLICY |= {"schedulingPolicy", "suspend", "managedBy"}
JOB_NAME_LABEL = "training.kubeflow.org/job-name"

each_kind = pytest.mark.parametrize("kind", OPERATORS)


def manifests(kind):
    found = (one for path in FOLDER.glob("*.yaml") for one in YAML(typ="safe").load_all(path))
    return [one for one in found if one["kind"] == kind]


def roles(kind):
    (job,) = manifests(kind)
    return job["spec"][f"{kind.removesuffix('Job').lower()}ReplicaSpecs"]


def container(role):
    (only,) = role["template"]["spec"]["containers"]
    return only


@each_kind
def test_a_job_has_only_fields_that_its_operator_knows(kind):
    (job,), known = manifests(kind), OPERATORS[kind]
    assert job["apiVersion"] == "kubeflow.org/v1"
    assert job["spec"].keys() <= known["spec"]
    assert isinstance(job["spec"].get("nprocPerNode", ""), str)
    assert job["spec"]["runPolicy"].keys() <= RUN_POLICY
    assert job["spec"]["runPolicy"]["cleanPodPolicy"] in {"All", "Running", "None"}
    assert roles(kind).keys() <= known["roles"]
    for role in roles(kind).values():
        assert role.keys() == {"replicas", "template", "restartPolicy"}
        assert container(role)["name"] == known["container"]
        assert known["port"] in container(role)["ports"]


@each_kind
def test_exit_codes_decide_on_restarts_unless_torchrun_hides_them(kind):
    for role in roles(kind).values():
        hidden = container(role)["command"][0] == "torchrun"
        assert role["restartPolicy"] == ("OnFailure" if hidden else "ExitCode")


@each_kind
def test_restarts_end_and_every_container_has_a_user_that_is_not_root(kind):
    for role in roles(kind).values():
        assert "run.max_restarts_without_progress=10" in container(role)["command"]
        assert role["template"]["spec"]["securityContext"]["runAsUser"] == 1000


def test_the_pytorchjob_has_restarts_for_all_its_pods_and_time_to_save():
    (job,), own = manifests("PyTorchJob"), roles("PyTorchJob").values()
    assert job["spec"]["runPolicy"]["backoffLimit"] == 10 * sum(role["replicas"] for role in own)
    for role in own:
        environ = {variable["name"]: variable["value"] for variable in container(role)["env"]}
        grace = role["template"]["spec"]["terminationGracePeriodSeconds"]
        assert 30 < int(environ["TORCH_ELASTIC_SHUTDOWN_TIMEOUT"]) < grace


@each_kind
def test_model_dir_is_on_a_volume_that_all_pods_can_write(kind):
    (claim,) = manifests("PersistentVolumeClaim")
    assert claim["spec"]["accessModes"] == ["ReadWriteMany"]
    for role in roles(kind).values():
        model_dir = Path(container(role)["command"][-1].removeprefix("run.model_dir="))
        mounts = {mount["mountPath"]: mount["name"] for mount in container(role)["volumeMounts"]}
        volumes = {volume["name"]: volume for volume in role["template"]["spec"]["volumes"]}
        volume = volumes[mounts[str(model_dir.parent)]]
        assert volume["persistentVolumeClaim"] == {"claimName": claim["metadata"]["name"]}


@pytest.mark.parametrize("kind", [*OPERATORS, "TrainJob"])
def test_a_policy_admits_a_jobs_own_pods_on_every_port_and_no_others(kind):
    (job,) = manifests(kind)
    label = JOB_NAME_LABEL if kind in OPERATORS else "jobset.sigs.k8s.io/jobset-name"
    own = {"podSelector": {"matchLabels": {label: job["metadata"]["name"]}}}
    wanted = {**own, "policyTypes": ["Ingress"], "ingress": [{"from": [own]}]}
    assert wanted in [policy["spec"] for policy in manifests("NetworkPolicy")]


def test_the_trainjob_names_a_runtime_that_has_what_the_controller_looks_for():
    (job,), (runtime,) = manifests("TrainJob"), manifests("TrainingRuntime")
    assert job["spec"]["runtimeRef"] == {"kind": "TrainingRuntime", "name": "torchest"}
    assert (runtime["metadata"]["name"], "torch" in runtime["spec"]["mlPolicy"]) == (
        "torchest",
        True,
    )
    (nodes,) = runtime["spec"]["template"]["spec"]["replicatedJobs"]
    labels = nodes["template"]["metadata"]["labels"]
    assert labels["trainer.kubeflow.org/trainjob-ancestor-step"] == "trainer"
    assert nodes["name"] == container(nodes["template"]["spec"])["name"] == "node"


def test_the_trainjob_has_the_pods_of_the_pytorchjob_and_restarts_them_together():
    (job,), (runtime,) = manifests("TrainJob"), manifests("TrainingRuntime")
    jobset = runtime["spec"]["template"]["spec"]
    own, master = jobset["replicatedJobs"][0]["template"]["spec"], roles("PyTorchJob")["Master"]
    assert (jobset["failurePolicy"], own["backoffLimit"]) == ({"maxRestarts": 10}, 0)
    for key in ("terminationGracePeriodSeconds", "securityContext", "volumes"):
        assert own["template"]["spec"][key] == master["template"]["spec"][key]
    for key in ("image", "env", "volumeMounts"):
        assert container(own)[key] == container(master)[key]
    *command, model_dir = job["spec"]["trainer"]["command"]
    assert command == container(master)["command"][:-1]
    assert model_dir == f"run.model_dir=/runs/{job['metadata']['name']}"


def test_the_image_is_the_one_that_the_jobs_name_and_is_made_of_files_that_exist():
    text = (FOLDER / "Dockerfile").read_text()
    images = {container(role)["image"] for kind in OPERATORS for role in roles(kind).values()}
    assert images == {f"torchest:{te.__version__}"}
    assert f"--tag {images.pop()} " in text
    copies = [shlex.split(line)[1:-1] for line in text.splitlines() if line.startswith("COPY")]
    sources = {source for copy in copies for source in copy}
    admitted = (FOLDER / "Dockerfile.dockerignore").read_text().split()
    assert "configs" in sources
    assert all((ROOT / source).exists() and f"!{source}" in admitted for source in sources)


@pytest.mark.parametrize("name", ["Chief", "Worker", "PS", "Evaluator"])
def test_each_command_of_the_tfjob_passes_check_with_its_tf_config(name, monkeypatch):
    monkeypatch.chdir(ROOT / "configs")
    cluster = {
        type.lower(): [f"job-{type.lower()}-{i}.default.svc:2222" for i in range(role["replicas"])]
        for type, role in roles("TFJob").items()
    }
    tf_config = json.dumps({"cluster": cluster, "task": {"type": name.lower(), "index": 0}})
    program, command, *arguments = container(roles("TFJob")[name])["command"]
    checked = CliRunner().invoke(main, ["check", *arguments], env={"TF_CONFIG": tf_config})
    assert (program, command, checked.exit_code) == ("torchest", "run", 0), checked.output
    assert f"role:      {name.lower()}:0" in checked.stdout
    assert "ParameterServerStrategy" in checked.stdout


@pytest.mark.slow
@pytest.mark.processes
def test_the_pytorchjobs_command_trains_with_the_operators_variables(start, network, tmp_path):
    (job,) = manifests("PyTorchJob")
    (tmp_path / "digits.yaml").write_bytes((ROOT / "configs/digits.yaml").read_bytes())
    master, worker = (
        start(
            *container(role)["command"],
            *("run.model_dir=run", "train.max_steps=100"),
            on=(network, "ab"[rank]),
            PET_NNODES=2,
            PET_NODE_RANK=rank,
            PET_NPROC_PER_NODE=job["spec"]["nprocPerNode"],
            PET_MASTER_ADDR=network.address("a"),
            PET_MASTER_PORT=23456,
            RANK=rank,
            WORLD_SIZE=4,
        )
        for rank, role in enumerate(roles("PyTorchJob").values())
    )
    assert (master.wait(150), worker.wait()) == (0, 0), master.stderr + worker.stderr
    assert "on 4 trainers" in master.stderr
    assert json.loads(master.stdout.splitlines()[-1])["accuracy"] >= 0.9


@pytest.mark.slow
@pytest.mark.processes
def test_the_trainjobs_command_trains_with_the_controllers_variables(start, network, tmp_path):
    trainer = manifests("TrainJob")[0]["spec"]["trainer"]
    (tmp_path / "digits.yaml").write_bytes((ROOT / "configs/digits.yaml").read_bytes())
    first, second = (
        start(
            *trainer["command"],
            *("run.model_dir=run", "train.max_steps=100"),
            on=(network, host),
            PET_NNODES=trainer["numNodes"],
            PET_NODE_RANK=rank,
            PET_NPROC_PER_NODE=trainer["numProcPerNode"],
            PET_MASTER_ADDR=network.address("a"),
            PET_MASTER_PORT=29500,
        )
        for rank, host in enumerate("ab")
    )
    assert (first.wait(150), second.wait()) == (0, 0), first.stderr + second.stderr
    assert "on 4 trainers" in first.stderr
    assert json.loads(first.stdout.splitlines()[-1])["accuracy"] >= 0.9
