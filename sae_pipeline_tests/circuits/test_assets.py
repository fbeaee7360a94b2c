"""`circuits/<name>`, and tracing in `serve`."""

import json
import re

import pytest
import torch

from sae_pipeline import PipelineError, load_sae, trace
from sae_pipeline_tests.circuits.conftest import set_up_mlps
from testbed.served import served


def page_data(text):
    return json.loads(re.search(r'"circuit",(.*)\);', text)[1])


def test_the_asset_has_the_graph_that_python_gives_with_labels(built):
    graph = trace(built.store / "saes/clt", "kalo mine suta <b>rivo").prune()
    metrics = json.loads((built.store / "circuits/one/metrics.json").read_text())
    assert [metrics[key] for key in ("replacement", "completeness", "faithfulness")] == pytest.approx(
        [graph.replacement, graph.completeness, graph.faithfulness]
    )
    nodes = json.loads((built.store / "circuits/one/graph.json").read_text())["nodes"]
    node = next(node for node in graph.nodes if node.kind == "feature" and node.layer == 1)
    feature = load_sae(built.store / "saes/clt").home.features()[48 + node.index]
    assert nodes[graph.nodes.index(node)]["clerp"] == node.label == feature.label
    assert "<b>rivo" not in (built.store / "circuits/one/index.html").read_text()

    both = json.loads((built.store / "circuits/both/metrics.json").read_text())
    shared = trace(built.store / "saes/mlp", ["kalo mine", "suta kalo mine"], "a")
    assert (both["token"], len(both["prompts"]), both["replacement"]) == ("a", 2, pytest.approx(shared.replacement))


def test_a_new_prompt_rebuilds_only_its_circuit(built):
    built.settings["circuits"]["more"] = {"transcoders": "clt", "prompt": "kalo"}
    assert built.build("circuits") == ["circuits/more"]
    del built.settings["circuits"]["more"]


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"transcoders": "mlp__layer1", "prompt": "a"}, "is no cross-layer transcoder.*Did you mean|Choose from"),
        ({"transcoders": "mlp"}, "either `prompt` or `prompts`"),
        ({"transcoders": "mlp", "prompts": ["a", "b"], "target": ["a", "b", "c"]}, "one for each prompt"),
    ],
)
def test_a_wrong_entry_is_named(bench, gpt2, keys, message):
    set_up_mlps(bench, gpt2, mlp={}).settings["circuits"] = {"c": keys}
    with pytest.raises(PipelineError, match=f"circuits.c.*({message})"):
        bench.pipeline()


def test_the_server_traces_and_intervenes_as_an_attached_transcoder_does(built):
    built.pipeline()
    with served(built.file) as server:
        client = server.client
        assert all(part in client.get("/").text for part in ('id="trace"', "/circuits/one/index.html"))
        url = client.post("/api/trace", json={"transcoders": "mlp", "prompt": "kalo mine suta"}).json()["url"]
        assert "tracing.js" in client.get(url).text
        page = page_data(client.get(url.replace("index.html", "data/circuit.js")).text)
        node = max((node for node in page["nodes"] if node["kind"] == "feature"), key=lambda node: node["influence"])
        change = [node["layer"], node["position"], node["index"], 0]
        asked = page["transcoders"] | {"ids": page["tokenIds"], "changes": [change], "shown": 9}
        _, before, after = client.post("/api/intervene", json=asked).json()["tokens"][0]
        with load_sae(built.store / f"saes/mlp__layer{node['layer']}").attach() as probe:
            plain = probe.run("kalo mine suta")
            probe.ablate(node["index"], positions=node["position"])
            expected = torch.cat([plain, probe.run("kalo mine suta")])[:, -1].softmax(1)[:, 9]
        assert [before, after] == pytest.approx(expected.tolist(), rel=1e-5)
        assert before != after

        stored = page_data(client.get("/circuits/both/data/circuit.js").text)
        assert stored["transcoders"] == page["transcoders"]
        for wrong, said in [
            ({"version": "0"}, "trained again"),
            ({"changes": [[0, 1, 48, 1]]}, "not the model's"),
            ({"changes": [[0, 1, 1, 1e39]]}, "overflows"),
        ]:
            assert said in client.post("/api/intervene", json=asked | wrong).json()["error"]
        assert "is empty" in client.post("/api/trace", json={"transcoders": "clt", "prompt": ""}).json()["error"]
        assert client.get(url.replace("index.html", "missing.js")).status_code == 404
