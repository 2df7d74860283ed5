"""Reading YAML into plain values, with the file and line of each. Tags are refused."""

import contextlib
import difflib
import functools
import itertools
import logging
import os
import re
import warnings
from collections.abc import Iterable, Iterator, Sequence
from types import ModuleType
from typing import Any

import yaml as libyaml
from ruamel.yaml import YAML, MappingNode, ScalarNode, SequenceNode, YAMLError
from ruamel.yaml import events as yaml_events
from ruamel.yaml.error import MarkedYAMLError

from torchest.core import files
from torchest.core.errors import ConfigError, ConfigTypeError
from torchest.data.formats.text import LINE_END, DecodeError, decode_file, encoding_of

logger = logging.getLogger(__name__)

MAX_BYTES = 2**20
MAX_DEPTH = 32
MAX_VALUES = 100_000  # with every alias written out

KeyPath = tuple[str | int, ...]

_TOO_DEEP = f"values may be nested {MAX_DEPTH} levels deep, aliases included."
_CORE = "tag:yaml.org,2002:"
_TYPED = {_CORE + name for name in ("null", "bool", "int", "float")}
_TEXT = {_CORE + name for name in ("str", "timestamp", "value", "merge")}
_VARIABLE = re.compile(r"\$(\$)?\{([A-Za-z_]\w*)(?::-([^}]*))?\}")
_ENTRY = re.compile(r",|[-:]\s")  # about one for each value
_NO_BREAK_SPACE = re.compile(r"[ -]*([\w.]+:)?[\xa0\u2007\u202f\u3000]")  # pasted from the web


class Document:
    """A YAML mapping, with the overrides of a command line.

    Attributes:
        data: The values: dicts, lists, strings, numbers, booleans and None.
    """

    def __init__(self, path: str, overrides: Sequence[str] = ()) -> None:
        self._path = path
        self._origins: dict[KeyPath, str] = {}
        self._texts: dict[KeyPath, str] = {}
        self._count = 0
        self.data = self._parse(_read_text(path), (), lambda line: f"{path}:{line}")
        if not isinstance(self.data, dict):
            raise ConfigError(f"{path} must hold sections such as `estimator:` and `train:`.")
        for override in overrides:
            self._override(override)

    def origin(self, path: KeyPath) -> str:
        """The file and line, or the override, that set `path` or its nearest parent."""
        prefixes = (path[:length] for length in range(len(path), 0, -1))
        return next((self._origins[p] for p in prefixes if p in self._origins), self._path)

    def error(self, path: KeyPath, message: str) -> ConfigError:
        """An error about the value at `path`."""
        return ConfigError(f"{self.origin(path)}: {dotted(path)}: {message}")

    @contextlib.contextmanager
    def with_location(self, *path: str | int, label: str | None = None) -> Iterator[None]:
        """Adds the file and the line to an error from building the section at `path`.

        Most messages begin with the name of the bad argument, which gives the exact line.
        """
        try:
            yield
        except (ConfigError, ConfigTypeError) as error:
            origin = self.origin((*path, str(error).split()[0]))
            raise ConfigError(f"{origin}: {label or path[0]}: {error}") from None

    def read_as_text(self, path: KeyPath) -> bool:
        """Restores the text of a number such as `007`. Returns False if there is no number."""
        if path not in self._texts:
            return False
        container = self.data
        for key in path[:-1]:
            container = container[key]
        container[path[-1]] = self._texts.pop(path)
        return True

    def _override(self, override: str) -> None:
        key, equals, text = override.partition("=")
        if not equals or not all(names := key.strip().split(".")):
            raise ConfigError(
                f"An override is dotted.key=value, such as train.max_steps=10, not {override!r}."
            )
        container: Any = self.data
        path: KeyPath = ()
        for depth, name in enumerate(names, 1):
            listed = isinstance(container, list) and name.isdecimal() and int(name) < len(container)
            if not (listed or isinstance(container, dict)):
                raise ConfigError(f"Override {override}: {dotted(path)} has no part {name!r}.")
            numbered = listed or (name.isdecimal() and int(name) in container)
            place: Any = int(name) if numbered else name
            path = (*path, place)
            if depth == len(names):
                if "params" in path[:-1] and not numbered:
                    _warn_if_typo(override, name, container)
                container[place] = self._override_value(text, path, f"Override {override}")
            elif not listed and container.get(place) is None:
                container[place] = {}
                self._origins[path] = f"Override {override}"
            elif isinstance(container[place], str) and "params" not in path:
                container[place] = _long_form(name, container[place])
            container = container[place]

    def _override_value(self, text: str, path: KeyPath, origin: str) -> Any:
        for known in (self._origins, self._texts):
            for stale in [p for p in known if p[: len(path)] == path]:
                del known[stale]
        self._origins[path] = origin
        if text.lstrip().startswith(("[", "{", '"', "'")):
            return self._parse(text, path, lambda line: origin)
        return self._plain(text, path)  # so that a path with " #" or ": " in it stays whole

    def _parse(self, text: str, path: KeyPath, origin: Any) -> Any:
        _check_size(text, origin)
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                node = YAML(typ="safe", pure=True).compose(text)
        except MarkedYAMLError as error:
            line = (error.problem_mark or error.context_mark).line + 1
            problem = " ".join(filter(None, (error.context, error.problem)))
            raise ConfigError(
                f"{origin(line)}: this is not valid YAML: {problem}. Indent with spaces, and put "
                "quotes around values that hold : { [ # or *."
            ) from None
        except YAMLError as error:
            problem = str(error).splitlines()[0]
            raise ConfigError(f"{origin(1)}: this is not YAML text: {problem}") from None
        except RecursionError:
            raise ConfigError(f"{origin(1)}: {_TOO_DEEP}") from None
        return None if node is None else self._build(node, path, origin, len(path))

    def _build(self, node: Any, path: KeyPath, origin: Any, depth: int) -> Any:
        here = origin(node.start_mark.line + 1)
        self._count += 1
        _check_limits(self._count, depth, here)
        self._origins.setdefault(path, here)
        tag = str(node.tag)
        if isinstance(node, SequenceNode) and tag == _CORE + "seq":
            return [self._build(n, (*path, i), origin, depth + 1) for i, n in enumerate(node.value)]
        if isinstance(node, MappingNode) and tag == _CORE + "map":
            return self._mapping(node, path, origin, depth)
        if not isinstance(node, ScalarNode) or tag not in _TYPED | _TEXT:
            shown = tag.replace(_CORE, "!!")
            raise ConfigError(
                f"{here}: tags such as {shown} are not read. Name code as module:name."
            )
        if tag in _TYPED or (node.style is None and _VARIABLE.search(node.value)):
            return self._plain(node.value, path)
        return self._expand(node.value, path)

    def _mapping(self, node: MappingNode, path: KeyPath, origin: Any, depth: int) -> dict[Any, Any]:
        entries, own = {}, set()
        for place, (key_node, value) in enumerate(self._merged(node, path)):
            here = origin(key_node.start_mark.line + 1)
            if not isinstance(key_node, ScalarNode):
                raise ConfigError(f"{here}: a key must be a name, and not a list or a mapping.")
            key = _typed(key_node.value) if str(key_node.tag) == _CORE + "int" else key_node.value
            if key in own:
                first = self._origins[(*path, key)]
                raise ConfigError(
                    f"{here}: {dotted((*path, key))} is also set at {first}. Keep one."
                )
            if place >= len(node.merge or ()):
                own.add(key)
            entries[key], self._origins[(*path, key)] = value, here
        return {
            k: self._build(value, (*path, k), origin, depth + 1) for k, value in entries.items()
        }

    def _merged(self, node: MappingNode, path: KeyPath) -> list[Any]:
        """The entries merged in by `<<`, also listed in `node.merge`, and then the node's own."""
        merges = [entry for entry in node.value if str(entry[0].tag) == _CORE + "merge"]
        if len(merges) > 1:  # ruamel.yaml takes several only as one list
            sources = [
                s for _, v in merges for s in (v.value if isinstance(v, SequenceNode) else [v])
            ]
            own = [entry for entry in node.value if entry not in merges]
            node.value = [(merges[0][0], SequenceNode(_CORE + "seq", sources)), *own]
        try:
            _yaml().constructor.flatten_mapping(node)
        except YAMLError:
            raise self.error(path, "<< takes a mapping, or a list of mappings.") from None
        return node.value

    def _plain(self, text: str, path: KeyPath) -> Any:
        text = self._expand(text, path)
        value = _typed(text)
        if isinstance(value, (int, float)):
            self._texts[path] = text
        return value

    def _expand(self, text: str, path: KeyPath) -> str:
        """Substitutes variables. It runs after parsing, so they cannot change the structure."""

        def fill(match: re.Match[str]) -> str:
            escaped, name, default = match.groups()
            if escaped:
                return match[0][1:]
            if name not in os.environ and default is None:
                raise self.error(
                    path, f"${{{name}}} is not set. Set it, or write ${{{name}:-default}}."
                )
            return os.environ.get(name) or default or ""

        return _VARIABLE.sub(fill, text)


def dotted(path: KeyPath) -> str:
    """`path` as an override would spell it."""
    return ".".join(map(str, path))


def escaped(value: Any) -> Any:
    """`value` as it must be written in order to be read back unchanged."""
    if isinstance(value, dict):
        return {key: escaped(item) for key, item in value.items()}
    if isinstance(value, list):
        return [escaped(item) for item in value]
    return _VARIABLE.sub(lambda match: "$" + match[0], value) if isinstance(value, str) else value


def _check_size(text: str, origin: Any) -> None:
    """Applies the limits before ruamel.yaml, which reads YAML 1.2 but is slow, builds `text`."""
    try:
        loader = getattr(libyaml, "CBaseLoader", libyaml.BaseLoader)
        _count_values(libyaml.parse(text, loader), libyaml.events, origin)
    except libyaml.YAMLError:  # it reads YAML 1.1, so ruamel.yaml decides what is valid
        _check_limits(len(_ENTRY.findall(text)), 0, origin(1))
        with contextlib.suppress(YAMLError), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            _count_values(YAML(typ="safe", pure=True).parse(text), yaml_events, origin)


def _count_values(events: Iterable[Any], kinds: ModuleType, origin: Any) -> None:
    """`kinds` is the parser's module of event classes."""
    count = 0
    sizes: dict[str | None, int] = {}
    parents: list[tuple[Any, int, Iterator[bool]]] = []  # start event, count, is-key cycle
    for event in events:
        depth = len(parents)
        if isinstance(event, kinds.CollectionEndEvent):
            start, before, _ = parents.pop()
            sizes[start.anchor] = count - before
        elif isinstance(event, kinds.NodeEvent):
            is_key, size = bool(parents) and next(parents[-1][2]), 1
            if isinstance(event, kinds.AliasEvent):
                size = sizes.get(event.anchor, 1)
                if any(start.anchor == event.anchor for start, _, _ in parents):
                    depth = MAX_DEPTH + 1  # it holds itself
            elif isinstance(event, kinds.CollectionStartEvent):
                keyed = isinstance(event, kinds.MappingStartEvent)
                parents.append((event, count, itertools.cycle([keyed, False])))
            count += 0 if is_key else size
            _check_limits(count, depth, origin(event.start_mark.line + 1))


def _check_limits(count: int, depth: int, place: str) -> None:
    if count > MAX_VALUES:
        raise ConfigError(
            f"{place}: a job may hold {MAX_VALUES:,} values, counting each alias in full. "
            "Keep large lists in a file of their own."
        )
    if depth > MAX_DEPTH:
        raise ConfigError(f"{place}: {_TOO_DEEP}")


def _warn_if_typo(override: str, name: str, params: dict[Any, Any]) -> None:
    """Warns of a likely typo. It cannot be an error, since `params` takes any key."""
    near = difflib.get_close_matches(name, list(map(str, params)), n=1, cutoff=0.8)
    if near and name not in params:
        logger.warning("Override %s adds a new key. Did you mean %r?", override, near[0])


def _long_form(key: str, text: str) -> dict[str, str]:
    """The mapping that `key: text` is short for, so that an override can add to it."""
    if key == "warm_start_from":
        return {"ckpt_to_initialize_from": text}
    return {"call" if ":" in text else "type": text}


@functools.cache
def _yaml() -> YAML:
    return YAML(typ="safe", pure=True)


def _typed(text: str) -> Any:
    """`text` as a YAML 1.2 number, boolean or null if it is one, and otherwise unchanged."""
    tag = _yaml().resolver.resolve(ScalarNode, text, (True, False))
    if str(tag) not in _TYPED or "\n" in text:
        return text
    try:
        return _yaml().constructor.construct_non_recursive_object(ScalarNode(tag, text))
    except (ValueError, IndexError):
        return text


def _read_text(path: str) -> str:
    try:
        with files.open_file(path) as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise ConfigError(f"Cannot read the job file {path}: {error.strerror or error}.") from None
    if len(data) > MAX_BYTES:
        raise ConfigError(f"{path} is larger than 1 MiB, the limit for a job file.")
    text = _decode(path, data)
    for number, line in enumerate(LINE_END.split(text), 1):
        if found := _NO_BREAK_SPACE.match(line):
            raise ConfigError(
                f"{path}:{number}: this line has a no-break or wide space "
                f"(U+{ord(found[0][-1]):04X}), which YAML does not take for a space. Replace it "
                "with a plain one."
            )
    return text


def _decode(path: str, data: bytes) -> str:
    """Windows-1252, which older editors save, is read only where none of the text is UTF-8."""
    try:
        return decode_file(data)
    except DecodeError as error:
        problem = f"{path}:{error.line}: this line is not UTF-8 text."
    if encoding_of(data) == "utf-8" and data.decode(errors="ignore").isascii():
        with contextlib.suppress(DecodeError):
            text = decode_file(data, "cp1252")
            logger.warning("%s It is read as Windows-1252. Save the file as UTF-8.", problem)
            return text
    raise ConfigError(f"{problem} Correct it, and save the file as UTF-8.")
