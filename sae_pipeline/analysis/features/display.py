"""Features as a notebook and a terminal show them. Labels and examples are untrusted text."""

import base64
from html import escape
from typing import Any

from sae_pipeline.models.tokens import printable

_EXAMPLES = 6
_LISTED = 20
_BEFORE = 12
_AFTER = 5
_CELL = '<td style="text-align:left">{}</td>'


def _name(feature: Any) -> str:
    label = feature.label or ", ".join(map(repr, feature.tokens[:5])) or "(no label)"
    if feature.reliable is False:
        return f"{printable(label)} (unreliable)"
    return printable(label)


def _facts(feature: Any) -> str:
    score = "" if feature.score is None else f" Its label scores {feature.score:.2f}."
    return f"Fires on {feature.density:.3%} of rows, up to {feature.max:.3g}.{score}"


def _promoted(feature: Any) -> str:
    if not feature.promotes:
        return ""
    return f"Promotes {', '.join(map(repr, list(feature.promotes)[:6]))}"


def _window(example: Any) -> list[tuple[int, str]]:
    places = range(max(example.position - _BEFORE, 0), min(example.position + _AFTER + 1, len(example.tokens)))
    return [(at, example.tokens[at].replace("\n", "↵")) for at in places]


def _example_text(example: Any) -> str:
    if not example.tokens:
        return printable(example.text or f"{example.path}, item {example.item}")
    return printable("".join(f"«{token}»" if at == example.position else token for at, token in _window(example)))


def _example_html(example: Any, largest: float) -> str:
    if example.tokens:
        shades = ((0.8 * example.activations.get(at, 0) / largest, token) for at, token in _window(example))
        return "".join(
            f'<span style="background:rgba(255,136,40,{shade:.2f})">{escape(token)}</span>' for shade, token in shades
        )
    image = example._image
    if image:
        source = f"data:image/{'png' if image[1:4] == b'PNG' else 'jpeg'};base64,{base64.b64encode(image).decode()}"
        return f'<img width="96" src="{source}" alt="{escape(example.path)}">'
    return escape(_example_text(example))


def feature_text(feature: Any) -> str:
    lines = [f"#{feature.number} {_name(feature)}", _facts(feature), printable(feature.note or ""), _promoted(feature)]
    lines += [f"{each.activation:7.3g}  {_example_text(each)}" for each in feature.examples[:_EXAMPLES]]
    return "\n".join(filter(None, lines))


def feature_html(feature: Any) -> str:
    notes = "<br>".join(map(escape, filter(None, [_facts(feature), feature.note, _promoted(feature)])))
    rows = (
        f"<tr><td>{each.activation:.3g}</td>{_CELL.format(_example_html(each, feature.max))}</tr>"
        for each in feature.examples[:_EXAMPLES]
    )
    title = f"<b>#{feature.number} <bdi>{escape(_name(feature))}</bdi></b>"
    return f"<div>{title}<br>{notes}<table>{''.join(rows)}</table></div>"


def _rest(count: int) -> str:
    if count > _LISTED:
        return f"… and {count - _LISTED:,} more"
    return "" if count else "No features"


def list_text(features: Any) -> str:
    lines = [f"{f'#{each.number}':>7} {each.density:8.3%}  {_name(each)}" for each in features[:_LISTED]]
    return "\n".join(filter(None, [*lines, _rest(len(features))]))


def list_html(features: Any) -> str:
    rows = (
        f"<tr><td>#{each.number}</td>{_CELL.format(escape(_name(each)))}<td>{each.density:.3%}</td>"
        f"{_CELL.format(''.join(_example_html(best, each.max) for best in each.examples[:1]))}</tr>"
        for each in features[:_LISTED]
    )
    titles = "".join(
        f'<th style="text-align:left">{title}</th>' for title in ("Feature", "Label", "Density", "Strongest")
    )
    return f"<div><table><tr>{titles}</tr>{''.join(rows)}</table>{_rest(len(features))}</div>"
