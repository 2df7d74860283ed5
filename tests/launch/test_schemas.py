"""Every manifest, against the models that Kubernetes and Kubeflow generate from their schemas.

The models' own readers drop a field that they do not know, so this walks their declarations.
"""

import copy
import re
import typing
from pathlib import Path

import pytest
from kubeflow.training import models as operator
from kubeflow_trainer_api import models as trainer
from kubernetes.client import models as core
from ruamel.yaml import YAML

FOLDER = Path(__file__).parents[2] / "launch" / "kubernetes"
MANIFESTS = [
    pytest.param(one, id=f"{one['kind']}-{one['metadata']['name']}")
    for path in sorted(FOLDER.glob("*.yaml"))
    for one in YAML(typ="safe").load_all(path)
]
MODELS = {
    ("v1", "PersistentVolumeClaim"): core.V1PersistentVolumeClaim,
    ("networking.k8s.io/v1", "NetworkPolicy"): core.V1NetworkPolicy,
    ("kubeflow.org/v1", "TFJob"): operator.KubeflowOrgV1TFJob,
    ("kubeflow.org/v1", "PyTorchJob"): operator.KubeflowOrgV1PyTorchJob,
    ("trainer.kubeflow.org/v1alpha1", "TrainJob"): trainer.TrainerV1alpha1TrainJob,
    ("trainer.kubeflow.org/v1alpha1", "TrainingRuntime"): trainer.TrainerV1alpha1TrainingRuntime,
}
SCALARS = {"str": str, "int": int, "bool": bool}
# The maps whose keys the user chooses. The roles are checked in test_manifests.py.
OPEN = {"labels", "annotations", "matchLabels", "requests", "tfReplicaSpecs", "pytorchReplicaSpecs"}


def named(text):
    """The type that an older model gives as text."""
    if match := re.fullmatch(r"list\[(.+)\]", text):
        return list[named(match[1])]
    if match := re.fullmatch(r"dict\(str, (.+)\)", text):
        return dict[str, named(match[1])]
    return SCALARS.get(text) or getattr(core, text, None) or getattr(operator, text)


def check(value, kind, where=""):
    kind = named(kind) if isinstance(kind, str) else kind
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if origin in (typing.Union, typing.Annotated):  # an optional field, or a strict scalar
        check(value, arguments[0], where)
    elif origin in (list, dict):
        assert isinstance(value, origin), f"{where} must be a {origin.__name__}"
        for key, item in value.items() if origin is dict else enumerate(value):
            check(item, arguments[-1], f"{where}.{key}")
    elif kind in SCALARS.values():
        assert type(value) is kind, f"{where} must be of type {kind.__name__}"
    elif "actual_instance" in getattr(kind, "model_fields", ()):  # a number or a string
        kind.from_dict(value)
    else:
        check_object(value, kind, where)


def check_object(value, model, where):
    assert isinstance(value, dict), f"{where} must be a dict"
    if hasattr(model, "model_fields"):
        fields = {f.alias or name: f.annotation for name, f in model.model_fields.items()}
    else:
        fields = {key: model.openapi_types[name] for name, key in model.attribute_map.items()}
    for key, item in value.items():
        assert key in fields, f"{where} has no field {key}"
        check(item, fields[key], f"{where}.{key}")
    if hasattr(model, "model_fields"):  # each kind of model raises if a required field is absent
        model.from_dict(value)
    else:
        model(**{name: value.get(key) for name, key in model.attribute_map.items()})


def fields_of(value, is_open=False):
    """Each field in `value`, as its dict and its key."""
    if isinstance(value, dict | list):
        for key in list(value) if isinstance(value, dict) else range(len(value)):
            if isinstance(value, dict) and not is_open:
                yield value, key
            yield from fields_of(value[key], key in OPEN)


@pytest.mark.parametrize("manifest", MANIFESTS)
def test_a_manifest_keeps_to_its_schema(manifest):
    check(manifest, MODELS[manifest["apiVersion"], manifest["kind"]])


@pytest.mark.parametrize("manifest", MANIFESTS)
def test_any_misspelt_field_and_any_value_of_a_wrong_type_would_fail(manifest):
    manifest, model = copy.deepcopy(manifest), MODELS[manifest["apiVersion"], manifest["kind"]]
    for owner, key in list(fields_of(manifest)):
        value = owner[f"{key}x"] = owner.pop(key)
        with pytest.raises(AssertionError, match=f"has no field {key}x"):
            check(manifest, model)
        del owner[f"{key}x"]
        owner[key] = 0.5
        with pytest.raises(AssertionError, match=f"{key} must be"):
            check(manifest, model)
        owner[key] = value
