"""The YAML at the top of a dataset card, edited in place: what we do not change keeps its bytes."""

import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import Any

import yaml

from gbc_shards.errors import GbcError
from gbc_shards.limits import MIB, NESTING
from gbc_shards.storage.location import Location

README = "README.md"
Entry = dict[str, Any]  # of `configs` or `dataset_info`
_BLOCK = re.compile(r"(\s*---)[ \t]*(\r?\n)(.*?)(^---[ \t]*(?:\r?\n|\Z).*)", re.DOTALL | re.MULTILINE)
_CARD_BYTES = 16 * MIB
_YAML_BYTES = MIB
_YAML_NODES = 100_000  # a config of ours takes about 600
_Loader = getattr(yaml, "CSafeLoader", yaml.SafeLoader)  # ten times as fast, and in every wheel


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: Any) -> bool:
        return True


def _represent_text(dumper: yaml.SafeDumper, text: str) -> yaml.Node:
    """Quote text that other YAML readers could take for a number, such as `1e3`."""
    style = '"' if not text[:1].isalpha() or not text.isprintable() else None
    return dumper.represent_scalar("tag:yaml.org,2002:str", text, style)


_Dumper.add_representer(str, _represent_text)


@dataclass(frozen=True)
class Card:
    """A README.md, cut so that its YAML can be edited apart from its prose. Every edit gives a new card."""

    file: str
    opening: str
    front: str
    rest: str  # from the closing `---`
    newline: str

    @classmethod
    def read(cls, folder: Location) -> "Card":
        """Read a folder's card, or an empty one. A BOM is dropped, since it hides the YAML from `datasets`."""
        file = folder / README
        try:
            return cls.parse(file.read_all(_CARD_BYTES).decode("utf-8-sig") if file.exists() else "", str(file))
        except UnicodeDecodeError as error:
            raise GbcError(f"{file}: the card is not UTF-8 text ({error}). Save it as UTF-8.") from None

    @classmethod
    def parse(cls, text: str, file: str) -> "Card":
        """Cut a text into its YAML, which is empty if it has none, and its prose. `file` is named in messages."""
        text = re.sub(r"\r(?!\n)", "\n", text)  # YAML and Markdown take a lone CR for a line's end
        if block := _BLOCK.match(text):
            card = cls(file, block[1] + block[2], block[3], block[4], block[2])
        else:
            newline = "\r\n" if "\r\n" in text else "\n"
            card = cls(file, f"---{newline}", "", f"---{newline}{text}", newline)
        for key in ("configs", "dataset_info"):
            card.entries(key)
        return card

    @property
    def text(self) -> str:
        return self.opening + self.front + self.rest

    @property
    def body(self) -> str:
        """The prose below the YAML."""
        return self.rest.partition("\n")[2]

    def with_body(self, body: str) -> "Card":
        return replace(self, rest=self.rest.partition("\n")[0].rstrip("\r") + self.newline + body)

    @cached_property
    def _root(self) -> Any:
        return _once(Card._composed, replace(self, rest=""))

    def _composed(self) -> Any:
        if len(self.front) > _YAML_BYTES:
            raise self._fault(f"is longer than the limit of {_YAML_BYTES // MIB} MiB")
        try:
            self._check_size()
            root = yaml.compose(self.front, _Loader)
            if root is not None and _expanded_size(root, {}) > _YAML_NODES:
                raise self._fault(f"has aliases that expand past the limit of {_YAML_NODES:,} values")
        except (yaml.YAMLError, RecursionError) as error:
            raise self._invalid(error) from None
        if root is not None and not isinstance(root, yaml.MappingNode):
            raise self._fault("is not a map of keys and values")
        return root

    def _check_size(self) -> None:
        """First, since the parser's time for each value grows with its depth, and its stack can overflow."""
        depth = values = 0
        for event in yaml.parse(self.front, _Loader):
            values += isinstance(event, yaml.NodeEvent)
            depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
            if depth > NESTING:
                raise self._fault(f"is not valid: it is nested deeper than the limit of {NESTING} levels")
            if values > _YAML_NODES:
                raise self._fault(f"has more than the limit of {_YAML_NODES:,} values")

    @cached_property
    def data(self) -> dict[str, Any]:
        """The YAML as Python values, which cards with the same YAML share. Do not change them."""
        return _once(Card._constructed, replace(self, rest=""))

    def _constructed(self) -> dict[str, Any]:
        root = self._composed()  # its own, since constructing changes the nodes
        try:
            return yaml.constructor.SafeConstructor().construct_document(root) if root else {}
        except (yaml.YAMLError, ValueError, RecursionError) as error:
            raise self._invalid(error) from None

    def entries(self, key: str) -> dict[str, Entry]:
        """Return the entries of `configs` or `dataset_info`, by config name."""
        value = self.data.get(key) or []
        entries = [value] if isinstance(value, dict) else value
        if not isinstance(entries, list) or not all(isinstance(entry, dict) for entry in entries):
            raise self._fault(f"has a `{key}` that is not a list of configs")
        named = {str(entry.get("config_name", "default")): entry for entry in entries}
        if len(named) < len(entries):
            raise self._fault(f"names a config twice under `{key}`")
        return named

    @property
    def default_config(self) -> str | None:
        """The config that `load_dataset` takes when none is named, if the card marks one."""
        configs = self.entries("configs").items()
        return next((name for name, config in configs if config.get("default") or name == "default"), None)

    def with_entry(self, key: str, name: str, entry: Entry | None) -> "Card":
        """Replace or add one entry of `configs` or `dataset_info`. None removes it."""
        entries = self.entries(key)
        if entries.get(name) == entry:
            return self
        wanted = [e for e in (entries | {name: entry}).values() if e is not None]
        sequence = self._pair(key)[1]
        if not wanted or not isinstance(sequence, yaml.SequenceNode) or sequence.flow_style:
            return self.with_value(key, wanted or None)
        spans = [self._item_span(item) for item in sequence.value]
        end = spans[-1][1]
        start, stop = spans[list(entries).index(name)] if name in entries else (end, end)
        lines = self._dump([entry], sequence.start_mark.column) if entry else ""
        return self._spliced(start, stop, lines, self.data | {key: wanted})

    def with_value(self, key: str, value: Any) -> "Card":
        """Set one top-level key. None removes it."""
        if self.data.get(key) == value:
            return self
        wanted = {k: v for k, v in (self.data | {key: value}).items() if k != key or v is not None}
        if self._root and self._root.flow_style:
            return self._spliced(0, len(self.front), self._dump(wanted, 0), wanted)
        name, old = self._pair(key)
        end = len(self.front)
        start, stop = (self._line_start(name.start_mark.index), self._line_end(old)) if name else (end, end)
        indent = self._root.start_mark.column if self._root else 0
        return self._spliced(start, stop, "" if value is None else self._dump({key: value}, indent), wanted)

    def _pair(self, key: str) -> tuple[Any, Any]:
        pairs = self._root.value if self._root else []
        return next((pair for pair in reversed(pairs) if pair[0].value == key), (None, None))

    def _item_span(self, item: yaml.Node) -> tuple[int, int]:
        return self._line_start(self.front.rfind("-", 0, item.start_mark.index)), self._line_end(item)

    def _line_start(self, index: int) -> int:
        return self.front.rfind("\n", 0, max(index, 0)) + 1

    def _line_end(self, node: yaml.Node) -> int:
        """Find where a node's last line ends. A block's own end mark lies past the comments that follow it."""
        while isinstance(node, yaml.CollectionNode) and not node.flow_style:
            node = node.value[-1][1] if isinstance(node, yaml.MappingNode) else node.value[-1]
        return self.front.find("\n", node.end_mark.index - 1) + 1

    def _dump(self, value: Any, indent: int) -> str:
        text = yaml.dump(value, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=1 << 20)
        return "".join(" " * indent + line + self.newline for line in text.split("\n")[:-1])

    def _spliced(self, start: int, stop: int, lines: str, wanted: dict[str, Any]) -> "Card":
        card = replace(self, front=self.front[:start] + lines + self.front[stop:])
        with suppress(GbcError):
            if repr(card.data) == repr(wanted):  # by text, since NaN differs from itself
                return card
        raise self._fault("cannot be edited in place, probably because of anchors in its configs")

    def _invalid(self, error: Exception) -> GbcError:
        mark = getattr(error, "problem_mark", None)
        line = f" near line {self.opening.count(chr(10)) + mark.line + 1}" if mark else ""
        return self._fault(f"is not valid{line} ({getattr(error, 'problem', None) or type(error).__name__})")

    def _fault(self, problem: str) -> GbcError:
        return GbcError(f"{self.file}: the YAML at the top of the card {problem}. Mend it and try again.")


@lru_cache(maxsize=32)
def _once(parse: Callable[[Card], Any], card: Card) -> Any:
    """Cache a parse, since a command reads a card many times, and each edit of its prose gives a new one."""
    return parse(card)


def _expanded_size(node: yaml.Node, sizes: dict[int, int]) -> int:
    if id(node) not in sizes:
        children = [] if isinstance(node, yaml.ScalarNode) else node.value
        if isinstance(node, yaml.MappingNode):
            children = [child for pair in children for child in pair]
        sizes[id(node)] = 1 + sum(_expanded_size(child, sizes) for child in children)
    return sizes[id(node)]
