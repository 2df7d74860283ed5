"""Describes all that a program can rely on: names, signatures, flags, job-file keys and routes.

To record a release, run this file with that release on `PYTHONPATH`, and save its output as
`surface.json` in the release's folder here.
"""

import dataclasses
import enum
import importlib
import inspect
import json
import re
from pathlib import Path

from torchest.cli.json_schema import job_schema
from torchest.cli.main import main

PACKAGES = """
    canned checkpoint cluster data distribute export feature_column learn metrics optim summary
"""
# The manual and the job files name these modules too. They have no `__all__`.
EXAMPLES = ["census", "custom_loop", "deepfm", "digits", "gan", "sentiment"]
MODULES = ["core.errors", *(f"examples.{name}" for name in EXAMPLES)]
ROUTES = [
    ["GET", "/v1/models/m"],
    ["GET", "/v1/models/m/metadata"],
    ["GET", "/v1/models/m/versions/{version}"],
    ["GET", "/v1/models/m/versions/{version}/metadata"],
    *(
        ["POST", f"/v1/models/m{version}:{method}"]
        for version in ("", "/versions/{version}")
        for method in ("predict", "classify", "regress")
    ),
]


def released():
    """What has been recorded of each release."""
    records = sorted(Path(__file__).parent.glob("v*/surface.json"))
    return [json.loads(record.read_text()) for record in records]


def parameters(value):
    """Each parameter as `name`, `name=default`, `*`, `*name` or `**name`."""
    try:
        signature = inspect.signature(value)
    except (TypeError, ValueError):
        return None
    found = []
    for own in signature.parameters.values():
        if own.kind is own.KEYWORD_ONLY and not any(name.startswith("*") for name in found):
            found.append("*")
        stars = {own.VAR_POSITIONAL: "*", own.VAR_KEYWORD: "**"}.get(own.kind, "")
        default = "" if own.default is own.empty else f"={_stable(own.default)}"
        found.append(f"{stars}{own.name}{default}")
    return ", ".join(found)


def _stable(default):
    return "..." if re.search(r" at 0x|<factory>|<class ", text := repr(default)) else text


def _is_ours(value):
    return getattr(value, "__module__", "").startswith("torchest")


def _members(cls):
    if issubclass(cls, enum.Enum):
        return {name: repr(member.value) for name, member in cls.__members__.items()}
    fields = dataclasses.fields(cls) if dataclasses.is_dataclass(cls) else ()
    found = {field.name: None for field in fields if not field.name.startswith("_")}
    for base in filter(_is_ours, cls.__mro__):
        for name in vars(base):
            if not name.startswith("_") or name in ("_call_for_each_replica", "_create_variable"):
                value = getattr(cls, name, None)
                found[name] = parameters(value) if inspect.isroutine(value) else None
    return found


def names():
    """The parameters of each public function, class and method. Any other name has None."""
    found = {}
    for part in ["", *PACKAGES.split(), *MODULES]:
        module = importlib.import_module(f"torchest.{part}".rstrip("."))
        own = [
            n for n, v in vars(module).items() if getattr(v, "__module__", "") == module.__name__
        ]
        for name in getattr(module, "__all__", [n for n in own if not n.startswith("_")]):
            path, value = f"{module.__name__}.{name}", getattr(module, name)
            is_enum = inspect.isclass(value) and issubclass(value, enum.Enum)
            found[path] = parameters(value) if callable(value) and not is_enum else None
            if inspect.isclass(value):
                found |= {f"{path}.{key}": member for key, member in _members(value).items()}
    return found


def commands():
    """The arguments and flags of each command."""
    return {
        name: [flag for option in command.params for flag in option.opts + option.secondary_opts]
        for name, command in main.commands.items()
    }


def job_file_keys():
    """The keys of each section of a job file."""
    schema = job_schema()
    sections = {"": schema, **schema["$defs"]}
    return {
        name: sorted(section.get("anyOf", [section])[0].get("properties", ()))
        for name, section in sections.items()
    }


if __name__ == "__main__":
    surface = {"names": names(), "commands": commands(), "keys": job_file_keys(), "routes": ROUTES}
    print(json.dumps(surface, indent=1, sort_keys=True))
