"""Finding the code that a job file names as `module:name`."""

import importlib
import os
import sys
from typing import Any

from torchest.core.errors import ConfigError, suggest


def add_search_folders(job_path: str) -> None:
    """Lets a job import from the working folder and, before all else, from beside its file."""
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    folder = os.path.dirname(os.path.abspath(job_path))
    if sys.path[0] != folder:
        sys.path.insert(0, folder)
    importlib.invalidate_caches()


def import_name(reference: str) -> Any:
    """The object that `module:name` or `file.py:name` refers to."""
    module_name, _, name = (part.strip() for part in reference.partition(":"))
    module_name = module_name.removeprefix("./").removesuffix(".py").replace("/", ".")
    if not name or not all(module_name.split(".")):
        raise ConfigError(f"must be module:name, such as model:model_fn, but is {reference!r}.")
    try:
        found: Any = importlib.import_module(module_name)
    except ModuleNotFoundError as error:
        if not f"{module_name}.".startswith(f"{error.name}."):
            raise  # the module is there, and the mistake is in it
        raise ConfigError(
            f"there is no module {module_name!r}. Install it, or put "
            f"{module_name.replace('.', '/')}.py beside the job file."
        ) from None
    for attribute in name.split("."):
        if not hasattr(found, attribute):
            public = [other for other in dir(found) if not other.startswith("_")]
            where = getattr(found, "__file__", None) or module_name
            raise ConfigError(f"{where} has no {attribute!r}. {suggest(attribute, public)}")
        found = getattr(found, attribute)
    return found
