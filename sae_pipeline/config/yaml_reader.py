"""Reading YAML as people type and save it, within fixed limits."""

import codecs
import re
from pathlib import Path
from typing import Any

import yaml

from sae_pipeline.errors import ConfigError

MAX_BYTES = 1 << 20
MAX_NODES = 200_000
MAX_CHARACTERS = 8 << 20
MAX_DEPTH = 50
_MERGE = "tag:yaml.org,2002:merge"


class _Loader(yaml.SafeLoader):
    """YAML 1.2 scalars: `3e-4` is a number, `010` is ten, and `no` or a date stays text."""

    yaml_implicit_resolvers: dict[Any, Any] = {}


for _tag, _pattern in {
    "null": r"~|null|Null|NULL|",
    "bool": r"true|True|TRUE|false|False|FALSE",
    "int": r"[-+]?([0-9]+|[0-9]{1,3}(_[0-9]{3})+)",
    # Short exponents only, so that a revision such as 607e307 stays text.
    "float": r"[-+]?(\.[0-9]+|[0-9]+(\.[0-9]*)?)([eE][-+]?[0-9]{1,2})?",
    "merge": r"<<",
}.items():
    _Loader.add_implicit_resolver(f"tag:yaml.org,2002:{_tag}", re.compile(f"^(?:{_pattern})$"), None)
_Loader.add_constructor("tag:yaml.org,2002:int", lambda loader, node: int(node.value))


def read_yaml(path: Path) -> Any:
    try:
        loader = _Loader(_read_text(path))
        root = loader.get_single_node()
        if root is None:
            return None
        _check_tree(root, path)
        return loader.construct_document(root)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        fix = "Indent with spaces, not tabs." if "\\t" in str(error.problem) else "Check its indentation and quotes."
        if "'`'" in str(error.problem):
            fix = "Remove the backticks that were pasted with it."
        raise ConfigError(f"{path}{line}: not valid YAML: {error.problem}. {fix}") from None
    except RecursionError:
        raise ConfigError(f"{path}: nested more than {MAX_DEPTH} levels deep. Flatten it.") from None
    except ConfigError:
        raise
    except (yaml.YAMLError, ValueError, KeyError, AttributeError) as error:
        raise ConfigError(f"{path}: not valid YAML: {error}. Save it as plain UTF-8 text.") from None


def _read_text(path: Path) -> str:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise ConfigError(f"Cannot read the project file {path}: {error.strerror}. Check the path.") from None
    if len(data) > MAX_BYTES:
        raise ConfigError(f"{path} is over the limit of 1 MiB for a project file. Use a `sweep` for many SAEs.")
    try:
        text = data.decode("utf-16" if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig")
    except UnicodeDecodeError:
        text = data.decode("cp1252", "replace")
    text = re.sub(r"\r\n?", "\n", text.rstrip("\x1a"))
    # Text pasted from a web page is indented with no-break spaces; editors leave tabs that YAML refuses.
    text = re.sub(r"(?m)^[ \xa0]+|(?<=:)[\t\xa0]+|\t+(?=#)", lambda run: " " * len(run[0]), text)
    return "\n".join(line.rstrip(" \t\xa0") for line in text.split("\n"))


def _check_tree(root: yaml.Node, path: Path) -> None:
    """Walks the document with aliases expanded, so that neither a cycle nor an alias bomb gets built."""
    waiting, visited, characters = [(root, 0, "")], 0, 0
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
        if key.tag == _MERGE:
            continue
        if key.value in lines:
            raise ConfigError(
                f"{path}, line {line}: the key {where}{key.value} is repeated (first on line {lines[key.value]}). "
                "Remove or rename one."
            )
        lines[key.value] = line
        key.tag = "tag:yaml.org,2002:str"
