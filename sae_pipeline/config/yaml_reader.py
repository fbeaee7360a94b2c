"""Reading a project file, or people's labels, as YAML 1.2, within fixed limits."""

import io
import re
from pathlib import Path
from typing import Any

import chardet
from ruamel import yaml
from ruamel.yaml.constructor import SafeConstructor

from sae_pipeline.errors import ConfigError

MAX_BYTES = 1 << 20
MAX_NODES = 200_000
MAX_CHARACTERS = 8 << 20
MAX_DEPTH = 50
_TAG = "tag:yaml.org,2002:"
_ENCODINGS = ("utf-8", "utf-8-sig", "utf-16", "cp1252")
_ODD_SPACE = re.compile(r"^[ \xa0]+|(?<=:)[\t\xa0]+|\t+(?=#)|[\t\xa0\x1a][ \t\xa0\x1a]{0,200}$", re.MULTILINE)
"""Pasted no-break spaces, and tabs between tokens. The parser refuses them, and working project files have them."""


class _Integer(int):
    spelling: str


class _Float(float):
    spelling: str


class _Constructor(SafeConstructor):
    """Numbers remember their spelling, for the keys that take text. Dates are text, as in YAML 1.2's core schema."""

    def integer(self, node: yaml.ScalarNode) -> int:
        number = _Integer(self.construct_yaml_int(node))
        number.spelling = node.value
        return number

    def fraction(self, node: yaml.ScalarNode) -> float:
        number = _Float(self.construct_yaml_float(node))
        number.spelling = node.value
        return number


_Constructor.add_constructor(f"{_TAG}int", _Constructor.integer)
_Constructor.add_constructor(f"{_TAG}float", _Constructor.fraction)
_Constructor.add_constructor(f"{_TAG}timestamp", _Constructor.construct_yaml_str)
_Constructor.add_constructor(f"{_TAG}value", _Constructor.construct_yaml_str)


def read_yaml(path: Path, text: str | None = None) -> Any:
    """`text` stands in for the file's own."""
    parser = yaml.YAML(typ="safe", pure=True)
    parser.Constructor = _Constructor
    try:
        root = parser.compose(_read_text(path) if text is None else text)
        if root is None:
            return None
        _check_tree(root, path)
        return parser.constructor.construct_document(root)
    except yaml.error.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        fix = "Indent with spaces, not tabs." if "\\t" in str(error.problem) else "Check its indentation and quotes."
        if "'`'" in str(error.problem):
            fix = "Remove the backticks that were pasted with it."
        raise ConfigError(f"{path}{line}: not valid YAML: {error.problem}. {fix}") from None
    except RecursionError:
        raise ConfigError(f"{path}: nested more than {MAX_DEPTH} levels deep. Flatten it.") from None
    except ConfigError:
        raise
    except (yaml.error.YAMLError, ValueError, LookupError, AttributeError, AssertionError) as error:
        raise ConfigError(f"{path}: not valid YAML: {error}. Save it as plain UTF-8 text.") from None


def read_bytes(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise ConfigError(f"Cannot read {path}: {error.strerror}. Check the path.") from None
    if len(data) > MAX_BYTES:
        raise ConfigError(f"{path} is over the limit of 1 MiB. Shorten it; for many SAEs, use a `sweep`.")
    return data


def _read_text(path: Path) -> str:
    data = read_bytes(path)
    encoding = chardet.detect(data, max_bytes=MAX_BYTES, include_encodings=_ENCODINGS)["encoding"]
    return with_plain_spaces(io.TextIOWrapper(io.BytesIO(data), encoding or "utf-8").read())


def with_plain_spaces(text: str) -> str:
    """Every character stays in its place."""
    return _ODD_SPACE.sub(lambda run: " " * len(run[0]), text)


def _check_tree(root: yaml.Node, path: Path) -> None:
    """Walks the document with aliases expanded, so that neither a cycle nor an alias bomb gets built."""
    waiting = [(root, 0, "")]
    visited = 0
    characters = 0
    while waiting:
        node, depth, where = waiting.pop()
        if depth > MAX_DEPTH:
            raise ConfigError(f"{path}: nested more than {MAX_DEPTH} levels deep, or an alias contains itself.")
        children = []
        if isinstance(node, yaml.SequenceNode):
            children = [(child, depth + 1, where) for child in node.value]
        elif isinstance(node, yaml.MappingNode):
            _check_keys(node, where, path)
            children = [(child, depth + 1, f"{where}{key.value:.100}.") for key, child in node.value]
            characters += sum(len(key.value) for key, _ in node.value)
        else:
            characters += len(node.value)
        if characters > MAX_CHARACTERS:
            raise ConfigError(f"{path}: its aliases expand to over 8 MiB of text. Use fewer nested aliases.")
        visited += len(children)
        if visited > MAX_NODES:
            raise ConfigError(f"{path}: its aliases expand to over {MAX_NODES:,} values. Use fewer nested aliases.")
        waiting += children


def _check_keys(mapping: yaml.MappingNode, where: str, path: Path) -> None:
    lines: dict[str, int] = {}
    for key, _ in mapping.value:
        line = key.start_mark.line + 1
        if not isinstance(key, yaml.ScalarNode):
            raise ConfigError(f"{path}, line {line}: a key must be a plain name. Check the brackets.")
        if key.tag == f"{_TAG}merge":
            continue
        if key.value in lines:
            raise ConfigError(
                f"{path}, line {line}: the key {where}{key.value} is repeated (first on line {lines[key.value]}). "
                "Remove or rename one."
            )
        lines[key.value] = line
        key.tag = f"{_TAG}str"
