from pathlib import Path

import pytest

from sae_pipeline.config.loading import parse_project
from sae_pipeline.errors import ConfigError


def project(layers="1-2", sae=None, **sites):
    harvest = {
        "dataset": "d",
        "model": "m",
        "layers": layers,
        "sites": sites or {"r": "h.*", "m": "h.*.mlp", "e": "wte"},
    }
    document = {"datasets": {"d": {"kind": "text", "path": "d"}}, "activations": {"lm": harvest}}
    return parse_project(document | {"saes": {"s": sae or {"data": "lm/e"}}}, Path("/project/sae.yaml"))


@pytest.mark.parametrize("layers", ["3-5", [5, 3, 4], "3,4, 5", ["3-4", 5]])
def test_each_layer_gets_a_site(layers):
    sites = project(layers, e="wte", r={"module": "h.*.mlp", "signal": "input"}).activations["lm"].sites
    assert {name: (site.module, site.signal) for name, site in sites.items()} == {"e": ("wte", "output")} | {
        f"r_{layer}": (f"h.{layer}.mlp", "input") for layer in (3, 4, 5)
    }


@pytest.mark.parametrize(
    ("sae", "expected"),
    [
        ({"data": "lm/r"}, {"s__layer1": "lm/r_1", "s__layer2": "lm/r_2"}),
        ({"data": "lm/r_2"}, {"s": "lm/r_2"}),
        ({"data": {"lm/r": 3, "lm/e": 1}}, {f"s__layer{at}": {f"lm/r_{at}": 3, "lm/e": 1} for at in (1, 2)}),
        (
            {"sweep": {"data": ["lm/m", "lm/e"]}},
            {"s__layer1__data_lm_m": "lm/m_1", "s__layer2__data_lm_m": "lm/m_2", "s__data_lm_e": "lm/e"},
        ),
    ],
)
def test_each_layer_gets_an_sae(sae, expected):
    assert {name: each.data for name, each in project(sae=sae).saes.items()} == expected


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        ({"layers": None}, "has a `\\*`; add `layers`"),
        ({"e": "wte"}, "no site has one"),
        ({"layers": "5-2"}, "'5-2' is no layer"),
        ({"layers": -1}, "'-1' is no layer"),
        ({"r": "h.*", "r_1": "x"}, r"sites\.r_1: a layer of another site"),
    ],
)
def test_mistakes_are_named(arguments, said):
    with pytest.raises(ConfigError, match=said):
        project(**arguments)
