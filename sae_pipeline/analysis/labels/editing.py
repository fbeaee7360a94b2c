"""Changing one label in the text of a labels file, so that the rest stays as its author typed it."""

import json
import re

from ruamel import yaml

LINE = re.compile(r"[^\r\n]*(?:\r\n|\r|\n|$)")
_COMMENT_AT_END = re.compile(r" {2,}#.*")


def with_label(typed: str, as_yaml: str, key: str, label: str) -> str:
    """`as_yaml` is the valid YAML that `typed` stands for, line by line."""
    root = yaml.YAML(typ="safe", pure=True).compose(as_yaml)
    text = _Text(typed, as_yaml)
    quoted = json.dumps(label, ensure_ascii=False)
    if not isinstance(root, yaml.MappingNode):
        return text.with_last_line(f"{key}: {quoted}")
    entry = _value_of(root, key)
    if entry is None and root.flow_style:  # JSON, as a program writes it
        return text.with_first_pair(root, f'"{key}": {quoted}')
    if entry is None:
        return text.with_last_line(f"{' ' * root.start_mark.column}{key}: {quoted}")
    if not isinstance(entry, yaml.MappingNode):
        return text.with_scalar(entry, quoted)
    old_label = _value_of(entry, "label")
    if old_label is None:
        return text.with_first_pair(entry, f'"label": {quoted}' if entry.flow_style else f"label: {quoted}")
    return text.with_scalar(old_label, quoted)


def _value_of(mapping: yaml.MappingNode, key: str) -> yaml.Node | None:
    return next((value for own, value in mapping.value if own.value == key), None)


class _Text:
    def __init__(self, typed: str, as_yaml: str) -> None:
        self._typed = typed
        self._lines = LINE.findall(typed)
        self._yaml_lines = as_yaml.split("\n")
        self._newline = "\r\n" if "\r\n" in typed else "\n"

    def with_last_line(self, line: str) -> str:
        line_end = self._newline if self._typed and not self._typed.endswith(("\n", "\r")) else ""
        return self._typed + line_end + line + self._newline

    def with_first_pair(self, mapping: yaml.MappingNode, pair: str) -> str:
        number = mapping.start_mark.line
        column = mapping.start_mark.column
        line = self._lines[number]
        if mapping.flow_style:
            new = line[: column + 1] + pair + (", " if mapping.value else "") + line[column + 1 :]
        else:
            new = " " * column + pair + self._newline + line
        return "".join([*self._lines[:number], new, *self._lines[number + 1 :]])

    def with_scalar(self, scalar: yaml.Node, quoted: str) -> str:
        first = scalar.start_mark.line
        last = scalar.end_mark.line - (scalar.end_mark.column == 0)  # a block ends at the start of the next line
        typed_first = self._lines[first].rstrip("\r\n")
        is_as_typed = typed_first == self._yaml_lines[first]
        if scalar.end_mark.column and (is_as_typed or last > first):
            rest = self._yaml_lines[last][scalar.end_mark.column :]
        else:  # YAML was given the label without its comment
            comment = _COMMENT_AT_END.search(typed_first)
            rest = comment[0] if comment else ""
        line_end = self._lines[last][len(self._lines[last].rstrip("\r\n")) :]
        new = self._yaml_lines[first][: scalar.start_mark.column] + quoted + rest + line_end
        return "".join([*self._lines[:first], new, *self._lines[last + 1 :]])
