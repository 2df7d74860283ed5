"""Which modules are gathered one at a time, and which parameters are not sharded at all."""

import collections
import fnmatch
from collections.abc import Iterator, Sequence

from torch import nn

from torchest.core.errors import ConfigError, suggest
from torchest.nn.embedding import sparse_tables

Selector = type | str
_LISTS = (nn.ModuleList, nn.Sequential)


def choose_units(model: nn.Module, selectors: Sequence[Selector] | None) -> list[nn.Module]:
    """The units, inner ones first. A module that shares a weight with one outside it is none."""
    modules = dict(model.named_modules())
    chosen = {*_repeated(model)} if selectors is None else {*_selected(modules, selectors)}
    uses = _uses(model)
    return [
        module
        for module in reversed(modules.values())
        if module in chosen and module is not model and _can_be_called(module)
        if (own := _uses(module)) and all(uses[key] == count for key, count in own.items())
    ]


def replicated(model: nn.Module) -> set[nn.Parameter]:
    """What FSDP cannot shard: single numbers, and tables whose gradients are sparse."""
    tables = {table.get_parameter("weight") for table in sparse_tables(model).values()}
    return tables | {parameter for parameter in model.parameters() if not parameter.ndim}


def _repeated(module: nn.Module) -> Iterator[nn.Module]:
    """The outermost modules that stand in a list with others of their class."""
    counts = collections.Counter(map(type, module.children()))
    for child in module.children():
        if isinstance(module, _LISTS) and counts[type(child)] > 1 and _can_be_called(child):
            yield child
        else:
            yield from _repeated(child)


def _selected(modules: dict[str, nn.Module], selectors: Sequence[Selector]) -> Iterator[nn.Module]:
    for selector in selectors:
        found = [module for path, module in modules.items() if _matches(selector, path, module)]
        if not any(map(_can_be_called, found)):
            names = {type(module).__name__ for module in modules.values()} | {*modules} - {""}
            name = selector if isinstance(selector, str) else selector.__name__
            fix = (
                f'For the modules in it, write "{name}.*".'
                if found
                else suggest(name, sorted(names))
            )
            raise ConfigError(
                f"shard_modules has {name!r}, which matches no module that runs. {fix}"
            )
        yield from found


def _matches(selector: Selector, path: str, module: nn.Module) -> bool:
    if isinstance(selector, type):
        return isinstance(module, selector)
    is_as_deep = path.count(".") == selector.count(".")
    return selector == type(module).__name__ or (is_as_deep and fnmatch.fnmatchcase(path, selector))


def _can_be_called(module: nn.Module) -> bool:
    return type(module).forward is not nn.Module.forward


def _uses(module: nn.Module) -> collections.Counter[int]:
    return collections.Counter(id(p) for _, p in module.named_parameters(remove_duplicate=False))
