"""Changing one entry in the text of a labels file, so that the rest stays as its author typed it."""

import json
import re

from ruamel import yaml

LINE = re.compile(r"[^\r\n]*(?:\r\n|\r|\n|$)")
_COMMENT_AT_END = re.compile(r" {2,}#.*")


def with_entry(typed: str, as_yaml: str, key: str, value: str | dict[str, str]) -> str:
    """`as_yaml` is the valid YAML that `typed` stands for, line by line."""
    root = yaml.YAML(typ="safe", pure=True).compose(as_yaml)
    if isinstance(root, yaml.MappingNode) and root.flow_style:  # JSON, as a program writes it
        return _in_braces(typed, root, key, value)
    newline = "\r\n" if "\r\n" in typed else "\n"
    pairs = root.value if isinstance(root, yaml.MappingNode) else []
    indent = " " * pairs[0][0].start_mark.column if pairs else ""
    entry = f"{indent}{key}: {json.dumps(value, ensure_ascii=False)}"
    found = next((pair for pair in pairs if pair[0].value == key), None)
    if found is None:
        line_end = newline if typed and not typed.endswith(("\n", "\r")) else ""
        return typed + line_end + entry + newline
    lines = LINE.findall(typed)
    first = found[0].start_mark.line
    last = _last_line(found[1])
    comments = [each.strip() for each in lines[first:last] if each.lstrip().startswith("# ")]
    at_end = _COMMENT_AT_END.search(lines[first].rstrip())
    old_value = as_yaml.split("\n")[first][: _end(found[1])]
    if at_end and at_end[0] not in old_value:
        entry += at_end[0]
    kept = [*comments, entry]
    return "".join([*lines[:first], *(each + newline for each in kept), *lines[last + 1 :]])


def _end(node: yaml.Node) -> int:
    """The column at which a value on its key's line ends."""
    return int(node.end_mark.column if node.start_mark.line == node.end_mark.line else 0)


def _last_line(node: yaml.Node) -> int:
    """A block ends only where the next key begins, so its last value tells where its own lines end."""
    if isinstance(node, yaml.MappingNode) and not node.flow_style:
        return _last_line(node.value[-1][1])
    return int(node.end_mark.line - (node.end_mark.column == 0))


def _in_braces(typed: str, root: yaml.MappingNode, key: str, value: str | dict[str, str]) -> str:
    lines = LINE.findall(typed)

    def offset(mark: yaml.error.StreamMark) -> int:
        return sum(map(len, lines[: mark.line])) + int(mark.column)

    spelled = json.dumps(value, ensure_ascii=False)
    for own_key, own_value in root.value:
        if own_key.value == key:
            return typed[: offset(own_value.start_mark)] + spelled + typed[offset(own_value.end_mark) :]
    after_brace = offset(root.start_mark) + 1
    return f'{typed[:after_brace]}"{key}": {spelled}{", " if root.value else ""}{typed[after_brace:]}'
