"""Builds the API reference from the docstrings, and the command reference from click.

`make docs` runs this. Any warning fails the build, and so does a public name with no entry.
"""

import importlib
import pkgutil
import shutil
import sys
import warnings
from pathlib import Path
from types import ModuleType

import click
import pdoc.doc
import pdoc.render

import torchest
from torchest.cli.main import main


def public_modules() -> dict[str, pdoc.doc.Module]:
    """The modules that have an `__all__`, which is what makes a name public."""
    found = pkgutil.walk_packages(torchest.__path__, "torchest.")
    packages = [importlib.import_module(entry.name) for entry in found if entry.ispkg]
    packages = [package for package in (torchest, *packages) if hasattr(package, "__all__")]
    members = [getattr(package, name) for package in packages for name in package.__all__]
    modules = [*packages, *(member for member in members if isinstance(member, ModuleType))]
    return {module.__name__: pdoc.doc.Module(module) for module in modules}


def commands() -> pdoc.doc.Module:
    """A page with each command's `--help`, in the form of a module that has only a docstring."""
    root = click.Context(main, info_name="torchest", terminal_width=96, **main.context_settings)
    contexts = [root] + [
        click.Context(command, root, name)
        for name, command in sorted(main.commands.items())
        if not command.hidden
    ]
    sections = [f"## {c.command_path}\n\n```text\n{c.get_help()}\n```" for c in contexts]
    module = ModuleType("commands", "\n\n".join(sections))
    module.__docformat__ = "markdown"  # or "Options:" would be read as a docstring's section
    return pdoc.doc.Module(module)


def missing_names(module: pdoc.doc.Module, html: str) -> list[str]:
    """The names in the module's `__all__` that its page does not describe."""
    return [
        f"{module.modulename}.{name}"
        for name in module.obj.__all__
        if not isinstance(getattr(module.obj, name), ModuleType) and f'id="{name}"' not in html
    ]


def build(folder: Path) -> list[str]:
    """Writes the pages into `folder`, and returns what is wrong with them."""
    modules = public_modules()
    pages = {**modules, "commands": commands()}
    pdoc.render.configure(docformat="google", footer_text=f"torchest {torchest.__version__}")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        html = {name: pdoc.render.html_module(page, pages) for name, page in pages.items()}
        html["index"] = pdoc.render.html_index(pages)
        search = pdoc.render.search_index(pages)

    shutil.rmtree(folder, ignore_errors=True)
    for name, text in html.items():
        path = folder / f"{name.replace('.', '/')}.html"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text, encoding="utf-8")
    (folder / "search.js").write_text(search, encoding="utf-8")

    missing = [name for key, module in modules.items() for name in missing_names(module, html[key])]
    return [str(warning.message) for warning in caught] + [f"No entry for {n}" for n in missing]


if __name__ == "__main__":
    folder = Path("build/docs")
    if problems := build(folder):
        sys.exit("\n".join(dict.fromkeys(problems)))
    print(f"Open {folder / 'index.html'}")
