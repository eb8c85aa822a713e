"""Read YAML or JSON as people save it, keeping the line of every value."""

import codecs
from dataclasses import dataclass
from difflib import get_close_matches
from pathlib import Path

import yaml

from common.errors import UserError

MAX_BYTES = 256 * 1024
MAX_ITEMS = 1024  # with a fixed depth, this also bounds what aliases can expand to


@dataclass(frozen=True)
class Item:
    """One value of a file. Scalars stay text, since YAML would read the index `1:0` as 60."""

    path: Path
    node: yaml.Node

    def error(self, message: str) -> UserError:
        return UserError(f"{self.path}, line {self.node.start_mark.line + 1}: {message}")

    @property
    def is_list(self) -> bool:
        return isinstance(self.node, yaml.SequenceNode)

    def text(self) -> str:
        if not isinstance(self.node, yaml.ScalarNode) or not self.node.value.strip():
            raise self.error("give a single value here")
        return str(self.node.value).strip()

    def items(self) -> list["Item"]:
        if not self.is_list or not 0 < len(self.node.value) <= MAX_ITEMS:
            raise self.error(f"give a list of 1 to {MAX_ITEMS} items here")
        return [Item(self.path, node) for node in self.node.value]

    def fields(
        self, required: tuple[str, ...], optional: tuple[str, ...] = ()
    ) -> dict[str, "Item"]:
        known = required + optional
        if not isinstance(self.node, yaml.MappingNode):
            raise self.error(f"give the keys {', '.join(known)} here")
        found = {}
        for key_node, value_node in self.node.value:
            key = Item(self.path, key_node)
            name = key.text()
            if name in found:
                raise key.error(f"{name} is given twice; keep one")
            if name not in known:
                nearest = get_close_matches(name.lower(), known, n=1) or known
                raise key.error(f"unknown key {name[:80]!r}; use {' or '.join(nearest)}")
            found[name] = Item(self.path, value_node)
        for name in required:
            if name not in found:
                raise self.error(f"the key {name} is missing; add it")
        return found


def read_document(path: Path) -> Item:
    text = _read_text(path).replace("\N{NO-BREAK SPACE}", " ")  # as pasted from a web page
    if text.lstrip().startswith("{"):
        text = text.replace("\t", " ")  # JSON may be indented with tabs, and YAML may not
    try:
        nodes = [node for node in yaml.compose_all(text, yaml.SafeLoader) if node.value != ""]
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise UserError(f"{path}, line {line}: {error.problem}; mend the YAML there") from error
    except (yaml.YAMLError, RecursionError) as error:
        cause = str(error).partition("\n")[0]
        raise UserError(f"{path} is not YAML ({cause}); save it as plain text") from error
    if len(nodes) != 1:
        raise UserError(f"{path} holds {len(nodes)} YAML documents; give exactly one")
    return Item(path, nodes[0])


def _read_text(path: Path) -> str:
    try:
        with path.open("rb") as file:
            content = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}; check --config") from error
    if len(content) > MAX_BYTES:
        raise UserError(f"{path} is over the limit of {MAX_BYTES // 1024} KiB; shorten it")
    if content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return content.decode("utf-16", errors="replace")
    # Names are ASCII, so bytes of another encoding can only be in comments.
    return content.decode("utf-8-sig", errors="replace")
