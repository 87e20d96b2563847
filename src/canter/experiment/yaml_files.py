"""Reading YAML as plain data, with the line of each key, and writing it. No tag makes an object."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from canter.experiment.errors import RunError, described, folded, keeps_case, shown
from canter.experiment.values import CURLY_QUOTES, GROUPED, NO_SEPARATORS, Grouped
from canter.store.atomic import write_file

LARGEST_FILE = 1 << 18
_MOST_VALUES = 50_000
"""Once aliases are expanded, since a few lines can stand for billions."""
_DEEPEST = 32
_TAG = "tag:yaml.org,2002:"
_ORDERED_DICT = f"{_TAG}python/object/apply:collections.OrderedDict"
_NAME = f"{_TAG}python/name:"
_SCALARS = {f"{_TAG}{kind}" for kind in ("null", "bool", "int", "float", "timestamp")}
_EXPONENT = re.compile(r"^[-+]?(\d[\d_]*\.?\d*|\.\d+)[eE][-+]?\d+$")

Keys = tuple[Any, ...]


@dataclass(frozen=True)
class Document:
    name: str
    text: str
    data: Any
    spans: Mapping[Keys, tuple[int, int]] = field(default_factory=dict)
    """The first and last line of each value, from 0, by its folded keys."""
    anchored: frozenset[Any] = frozenset()
    """The top-level keys whose values have an anchor."""
    aliased: frozenset[Any] = frozenset()
    """Those of them that an alias refers to."""
    repeats: tuple[tuple[str, int, int], ...] = ()
    """Each key that was given again, with its earlier line and its later, from 1."""

    def place(self, path: Sequence[Any]) -> str:
        """The file and line of the value under these keys, or of the nearest around it."""
        lines, keys = self.text.splitlines(), tuple(map(folded, path))
        depth = max((size for size in range(len(keys) + 1) if keys[:size] in self.spans), default=0)
        first, last = self.spans.get(keys[:depth], (0, len(lines)))
        line = first
        for key in (key for key in path[depth:] if isinstance(key, str)):
            # Inside a `dict(...)` text, or in Python, only a search can tell.
            pattern = re.compile(rf"^[^#]*?(?<![\w-]){re.escape(str(key))}['\"]?\s*[=:]", re.IGNORECASE)
            numbers = [*range(line, min(last + 1, len(lines))), *range(first, line)]
            line = next((number for number in numbers if pattern.search(lines[number])), line)
        return f"{self.name}, line {line + 1}"


def read_text(path: Path, limit: int = LARGEST_FILE) -> str:
    with path.open("rb") as file:
        contents = file.read(limit + 1)
    if len(contents) > limit:
        raise RunError(f"it is too large, at over {limit // 1024} KB.")
    try:
        return contents.decode(json.detect_encoding(contents))
    except UnicodeDecodeError as error:
        line = contents.count(b"\n", 0, error.start) + 1
        raise RunError(f"line {line}: it is damaged, or is not UTF-8 text. Save it as UTF-8.") from error


def read_yaml(path: Path, *, from_people: bool = True, last_wins: bool = False) -> Document:
    """The file's data: dicts, lists, tuples, text, numbers, switches and None.

    :param from_people: take merges, and read the name of a Python class as text. canter itself writes neither.
    :param last_wins: take a repeated key's last value, as PyYAML does, and keep every key as the text that it is.
    """
    try:
        return _parse(str(path), read_text(path), from_people, last_wins)
    except OSError as error:
        raise RunError(f"Cannot read {path}: {error.strerror or described(error)}.") from error
    except RunError as error:
        raise RunError(f"Cannot read {path}: {error}") from error


def _parse(name: str, text: str, from_people: bool, last_wins: bool) -> Document:
    try:
        loader = _Loader(text)
        root = loader.get_single_node()
    except yaml.MarkedYAMLError as error:
        raise RunError(_syntax_fault(text, error)) from error
    except yaml.reader.ReaderError as error:
        line = text.count("\n", 0, error.position) + 1
        raise RunError(f"line {line}: it is damaged, or is not UTF-8 text (it has a control character).") from error
    except (ValueError, OverflowError) as error:  # an escape that is no character
        raise RunError(f"it is damaged ({described(error)}).") from error
    if root is None:
        return Document(name, text, None)
    builder = _Builder(loader, from_people, last_wins)
    data = builder.build(root, ())
    pairs = root.value if isinstance(root, yaml.MappingNode) else []
    anchored = frozenset(key.value for key, value in pairs if id(value) in loader.anchored)
    aliased = frozenset(key.value for key, value in pairs if id(value) in loader.aliased)
    return Document(name, text, data, builder.spans, anchored, aliased, tuple(builder.repeats))


def _syntax_fault(text: str, error: yaml.MarkedYAMLError) -> str:
    mark, opened = error.problem_mark, error.context_mark
    if mark is None:
        return f"{error.problem}."
    first = opened.line if opened and "block" not in str(error.context) else max(mark.line - 1, 0)
    for number, line in reversed(list(enumerate(text.splitlines()))[first : mark.line + 1]):
        if cause := _typographic_fault(re.sub(r"(^|\s)#.*", "", line)):
            return f"line {number + 1}: {cause}"
    if "another document" in str(error.problem):
        return f"line {mark.line + 1}: --- begins a second document, and only one is read. Delete that line."
    if "'`'" in str(error.problem):
        return f"line {mark.line + 1}: it has a Markdown code fence, or a backtick. Delete that."
    if "'\\t'" in str(error.problem):
        return f"line {mark.line + 1}: YAML does not allow a tab here. Use spaces."
    context = f", {error.context} from line {opened.line + 1}" if opened and opened.line != mark.line else ""
    is_layout = "block" in str(error.context) or "mapping values" in str(error.problem)
    advice = " Check the indentation, and that each key has a colon and a space after it." if is_layout else ""
    return f"line {mark.line + 1}: {error.problem}{context}.{advice}"


def _typographic_fault(text: str) -> str | None:
    if re.search(rf"(^|[\s=(\[{{,])[{CURLY_QUOTES}]", text):
        return "it has curly quotes, from a word processor. Use ' or \"."
    if "\xa0" in text:
        return "it has a no-break space, as from a web page. Use plain spaces."
    return None


class _Loader(yaml.SafeLoader):
    def __init__(self, text: str) -> None:
        super().__init__(text)
        self.anchored: set[int] = set()
        self.aliased: set[int] = set()
        self._depth = 0

    def compose_node(self, parent: Any, index: Any) -> Any:
        event = self.peek_event()
        self._depth += 1
        if self._depth > _DEEPEST:
            raise yaml.MarkedYAMLError(problem=f"it is nested over {_DEEPEST} deep", problem_mark=event.start_mark)
        node = super().compose_node(parent, index)
        self._depth -= 1
        if event.anchor is not None:
            self.anchored.add(id(node))
        if isinstance(event, yaml.AliasEvent):
            self.aliased.add(id(node))
        return node


def _fault(node: yaml.Node, message: str) -> RunError:
    return RunError(f"line {node.start_mark.line + 1}: {message}")


def _check_not_split(node: yaml.ScalarNode, rest: str) -> None:
    """In brackets a comma parts values: `[1,024]` would be 1 and 24, and `{g: 9,81}` 9 and a key with no value."""
    mark: Any = node.start_mark
    if node.style is None and re.fullmatch(rest, node.value):
        before = mark.buffer[max(mark.pointer - 20, 0) : mark.pointer]
        if start := re.search(r"\d+,\Z", before):
            raise _fault(node, f"{start[0]}{node.value} is not one number. {NO_SEPARATORS}")


class _Builder:
    """Makes data of nodes. An alias gives a copy, so that no two parts of the result are one object."""

    def __init__(self, loader: _Loader, from_people: bool, last_wins: bool) -> None:
        self.spans: dict[Keys, tuple[int, int]] = {}
        self.repeats: list[tuple[str, int, int]] = []
        self._loader, self._from_people, self._last_wins, self._count = loader, from_people, last_wins, 0

    def build(self, node: yaml.Node, path: Keys) -> Any:
        self._spend(node, len(path))
        if isinstance(node, yaml.ScalarNode):
            return self._scalar(node)
        if node.tag in (f"{_TAG}map", _ORDERED_DICT):
            pairs = self._pairs(node, len(path), any(map(keeps_case, path)))
            return {key: self._child(first, value, (*path, folded(key))) for key, (first, value) in pairs.items()}
        if isinstance(node, yaml.SequenceNode) and node.tag in (f"{_TAG}seq", f"{_TAG}python/tuple"):
            items = [self._child(item, item, (*path, str(index))) for index, item in enumerate(node.value)]
            return items if node.tag == f"{_TAG}seq" else tuple(items)
        raise self._refused(node)

    def _child(self, first: yaml.Node, node: yaml.Node, path: Keys) -> Any:
        self.spans[path] = first.start_mark.line, max(node.end_mark.line, first.start_mark.line)
        return self.build(node, path)

    def _spend(self, node: yaml.Node, depth: int) -> None:
        self._count += 1 + (len(node.value) // 100 if isinstance(node, yaml.ScalarNode) else 0)
        if self._count > _MOST_VALUES or depth > _DEEPEST:
            raise _fault(node, f"with aliases expanded, it has over {_MOST_VALUES:,} values or {_DEEPEST} levels.")

    def _refused(self, node: yaml.Node) -> RunError:
        return _fault(node, f"the tag {shown(node.tag.replace(_TAG, '!!'))} is not plain data, and is not read.")

    def _pairs(self, node: yaml.Node, depth: int, is_exact: bool) -> dict[Any, tuple[yaml.Node, yaml.Node]]:
        """A mapping's own keys win over merged ones, and those of an earlier merge over those of a later."""
        own: dict[Any, tuple[yaml.Node, yaml.Node]] = {}
        merged: dict[Any, tuple[yaml.Node, yaml.Node]] = {}
        for key_node, value in self._written_pairs(node):
            self._spend(key_node, depth)
            if key_node.tag != f"{_TAG}merge":
                if (key := self._key(key_node, value)) in own:
                    earlier = own[key][0].start_mark.line + 1
                    if not self._last_wins:
                        raise _fault(key_node, f"{shown(key)} is given twice, here and on line {earlier}.")
                    self.repeats.append((key, earlier, key_node.start_mark.line + 1))
                own[key] = key_node, value
            elif not self._from_people:
                raise _fault(key_node, "<< is not supported.")
            else:
                for source in value.value if isinstance(value, yaml.SequenceNode) else [value]:
                    self._spend(source, depth)
                    if not isinstance(source, yaml.MappingNode):
                        raise _fault(key_node, "<< must be followed by the alias of a mapping, as in `<<: *base`.")
                    merged = self._pairs(source, depth + 1, is_exact) | merged
        replaced = set() if is_exact else set(map(folded, own))
        return {key: pair for key, pair in merged.items() if folded(key) not in replaced} | own

    def _written_pairs(self, node: yaml.Node) -> Iterator[tuple[yaml.Node, yaml.Node]]:
        if isinstance(node, yaml.MappingNode):
            yield from node.value
            return
        for arguments in node.value:  # an OrderedDict's: one list of pairs, or none
            for pair in arguments.value if isinstance(arguments, yaml.SequenceNode) else [None]:
                if not (isinstance(pair, yaml.SequenceNode) and len(pair.value) == 2):
                    raise _fault(pair or arguments, "an OrderedDict must be a list of pairs.")
                yield pair.value[0], pair.value[1]

    def _key(self, node: yaml.Node, value: yaml.Node) -> Any:
        if not isinstance(node, yaml.ScalarNode):
            raise _fault(node, "a key must be a name.")
        key = self._scalar(node)
        if value.value == "":
            _check_not_split(node, r"\d.*")
        if self._last_wins:
            return node.value
        if isinstance(key, float):
            return float(key)
        is_name = key is None or (type(key) is bool and node.value.lower() not in ("true", "false"))
        return node.value if is_name else key  # as `on` and `null` are here

    def _scalar(self, node: yaml.ScalarNode) -> Any:
        text = node.value
        if node.style is None and (cause := _typographic_fault(text)):
            raise _fault(node, cause)
        _check_not_split(node, r"0\d+")
        if node.tag in (f"{_TAG}str", f"{_TAG}value", f"{_TAG}merge"):
            return text
        if node.tag.startswith(_NAME) and self._from_people:
            return node.tag.removeprefix(_NAME)
        if node.tag not in _SCALARS:
            raise self._refused(node)
        if node.tag in (f"{_TAG}int", f"{_TAG}float"):
            if GROUPED.fullmatch(text):
                return Grouped(text)
            if ":" in text or "," in text:  # YAML would read 1:30 as 90
                return text
            if node.tag == f"{_TAG}int" and re.fullmatch(r"[-+]?0\d{1,30}", text):  # and 064 as 52
                return int(text)
        try:
            value = self._loader.yaml_constructors[node.tag](self._loader, node)
        except (ValueError, LookupError, AttributeError) as error:
            raise _fault(node, f"{shown(text)} is damaged: it is no {node.tag.removeprefix(_TAG)}.") from error
        return text if node.tag == f"{_TAG}timestamp" else value


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: Any) -> bool:
        return True

    def represent_text(self, text: str) -> yaml.Node:
        style = "|" if "\n" in text else '"' if _typographic_fault(text) else None
        return self.represent_scalar(f"{_TAG}str", text, style)


_Dumper.add_representer(str, _Dumper.represent_text)
_Dumper.add_representer(Grouped, lambda dumper, number: dumper.represent_float(float(number)))
_Dumper.add_representer(tuple, lambda dumper, items: dumper.represent_sequence(f"{_TAG}python/tuple", items))
for _side in (_Loader, _Dumper):  # to YAML 1.1 both of these are text
    _side.add_implicit_resolver(f"{_TAG}float", _EXPONENT, list("-+.0123456789"))
    _side.add_implicit_resolver(f"{_TAG}null", re.compile("^None$"), ["N"])


class _RowDumper(_Dumper):
    def represent_list(self, data: Any) -> Any:
        is_row = all(isinstance(item, int | float) for item in data)
        return self.represent_sequence(f"{_TAG}seq", data, flow_style=is_row)


_RowDumper.add_representer(list, _RowDumper.represent_list)


def yaml_text(data: Mapping[str, Any], heading: str, *, rows: bool = False, escaped: bool = False) -> str:
    """`heading` becomes a comment. `rows` puts each list of numbers on one line, and `escaped` keeps values ASCII."""
    lines = ("".join(char if char.isprintable() else "?" for char in line) for line in heading.splitlines())
    comment = "".join(f"# {line}".rstrip() + "\n" for line in lines)
    dumper = _RowDumper if rows else _Dumper
    return comment + yaml.dump(dict(data), Dumper=dumper, sort_keys=False, allow_unicode=not escaped)


def write_yaml(path: Path, data: Mapping[str, Any], heading: str) -> None:
    """`heading` becomes a comment."""
    contents = yaml_text(data, heading).encode()
    if len(contents) > LARGEST_FILE:
        raise RunError(f"Cannot write {path}: it would be over {LARGEST_FILE // 1024} KB, too large to be read again.")
    write_file(path, contents)
