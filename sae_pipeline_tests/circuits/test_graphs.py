"""Attribution graphs, against plain autograd and dense float64 arithmetic."""

import json
import shutil
from contextlib import ExitStack
from functools import partial

import numpy as np
import pytest
import torch
import transformers
from scipy.stats import spearmanr

from sae_pipeline import PipelineError, load_sae, trace
from sae_pipeline.analysis.circuits import attribution
from sae_pipeline.analysis.circuits.interventions import Change
from sae_pipeline.analysis.circuits.supernodes import supernodes
from sae_pipeline.analysis.circuits.tracer import Tracer
from sae_pipeline.engine.hub.sets import members_of
from sae_pipeline.models.hook_names import FAMILIES
from sae_pipeline_tests.circuits import random_sets
from sae_pipeline_tests.sae.foreign_files import tensors, write_saelens
from sae_pipeline_tests.sae.test_saelens_models import tiny_model

PROMPT = "kalo mine suta rivo kalo"


@pytest.fixture(scope="module")
def biased_gpt2(tmp_path_factory):
    folder = tmp_path_factory.mktemp("biased")
    return with_biases("gpt2", folder, num_hidden_layers=3), folder


def with_biases(family, folder, **shape):
    torch.manual_seed(0)
    model = tiny_model(family, folder, **shape)
    for name, parameter in model.named_parameters():
        if name.endswith("bias") or "ln_" in name:
            parameter.data += 0.2 * torch.randn_like(parameter)
    model.save_pretrained(folder)
    return model


def check_sums(graph):
    targets = [at for at, node in enumerate(graph.nodes) if node.kind in ("feature", "logit")]
    sums = graph.matrix.sum(1)[targets] + [graph.nodes[at].bias for at in targets]
    assert len(targets) > 30
    np.testing.assert_allclose(sums, [graph.nodes[at].pre_activation for at in targets], atol=2e-4)
    for node in graph.nodes:
        assert node.kind != "feature" or node.activation == pytest.approx(node.pre_activation, abs=1e-4)


@pytest.mark.parametrize("family", FAMILIES)
def test_edges_and_biases_add_up_to_each_pre_activation(tmp_path, family):
    grouped = {} if family in ("gpt2", "gptj", "gpt_neox") else {"num_attention_heads": 4, "sliding_window": 4}
    with_biases(family, tmp_path / "model", **grouped)
    hooks = [name.partition(".0.")[2] for name in FAMILIES[family].sites(0) if "norm" in name or "mid" in name]
    for hook in ("mlp.hook_in", *hooks):
        check_sums(trace(random_sets.per_layer(tmp_path / hook, tmp_path / "model", 2, hook=hook), PROMPT))
    check_sums(trace(random_sets.cross_layer(tmp_path / "across", tmp_path / "model", 2), PROMPT))


def test_so_do_those_of_a_sequential_gpt_neox(tmp_path):
    with_biases("gpt_neox", tmp_path / "model", use_parallel_residual=False)
    check_sums(trace(random_sets.per_layer(tmp_path / "set", tmp_path / "model", 2), PROMPT))


def frozen_by_autograd(model, ids, skips):
    """GPT-2 with its patterns and scales detached. Gives the embeddings, the MLPs' inputs and outputs, and logits."""

    def norm(module, x):
        x = x - x.mean(-1, keepdim=True)
        return x / (x.square().mean(-1, keepdim=True) + module.eps).sqrt().detach() * module.weight + module.bias

    model = model.double()
    embeddings = model.transformer.wte(ids)
    x = embeddings + model.transformer.wpe.weight[: len(ids)]
    inputs, outputs = [], []
    for block, skip in zip(model.transformer.h, skips, strict=True):
        q, k, v = (
            each.view(len(ids), 2, 16).transpose(0, 1) for each in block.attn.c_attn(norm(block.ln_1, x)).chunk(3, 1)
        )
        scores = (q @ k.mT / 4).masked_fill(~torch.ones(len(ids), len(ids), dtype=torch.bool).tril(), -torch.inf)
        x = x + block.attn.c_proj((scores.softmax(-1).detach() @ v).transpose(0, 1).flatten(1))
        inputs.append(norm(block.ln_2, x))
        skipped = inputs[-1] @ skip.double().T
        outputs.append(skipped + (block.mlp(inputs[-1]) - skipped).detach())
        x = x + outputs[-1]
    logits = model.lm_head(norm(model.transformer.ln_f, x))[-1]
    return embeddings, inputs, outputs, logits - logits.mean()


@pytest.mark.parametrize("is_cross_layer", [False, True])
def test_each_edge_is_a_gradient_times_what_its_source_writes(tmp_path, biased_gpt2, is_cross_layer):
    folder = biased_gpt2[1]
    write = random_sets.cross_layer if is_cross_layer else random_sets.per_layer
    graph = trace(write(tmp_path, folder, 3), PROMPT)
    weights = [random_sets.layer_weights(layer, skip=not is_cross_layer) for layer in range(3)]
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    skips = [each.get("W_skip", torch.zeros(32, 32)) for each in weights]
    embeddings, inputs, outputs, logits = frozen_by_autograd(model, torch.tensor(graph.token_ids), skips)

    def written_by(node):
        """[layers, width]"""
        written = torch.zeros(3, 32, dtype=torch.float64)
        if is_cross_layer:
            written[node.layer :] = random_sets.later_decoders(node.layer, 3)[node.index]
        else:
            written[node.layer] = weights[node.layer]["W_dec"][node.index]
        return node.activation * written

    errors = torch.stack(
        [y - x @ s.double().T - own["b_dec"] for x, y, s, own in zip(inputs, outputs, skips, weights, strict=True)]
    ).detach()
    for node in (node for node in graph.nodes if node.kind == "feature"):
        errors[:, node.position] -= written_by(node)
    for at in np.flatnonzero(graph.are("feature", "logit"))[::7]:
        target = graph.nodes[at]
        if target.kind == "logit":
            value = logits[target.index]
        else:
            value = inputs[target.layer][target.position] @ weights[target.layer]["W_enc"][:, target.index].double()
        by_token, *by_layer = torch.autograd.grad(
            value, [embeddings, *outputs], retain_graph=True, materialize_grads=True
        )
        by_layer = torch.stack(by_layer)
        edge_from = {
            "embedding": lambda node, g=by_token: g[node.position] @ embeddings[node.position].detach(),
            "error": lambda node, g=by_layer: g[node.layer, node.position] @ errors[node.layer, node.position],
            "feature": lambda node, g=by_layer: (g[:, node.position] * written_by(node)).sum(),
            "logit": lambda node: 0,
        }
        expected = [float(edge_from[node.kind](node)) for node in graph.nodes]
        np.testing.assert_allclose(graph.matrix[[at]].toarray()[0], expected, atol=1e-4)


@pytest.fixture(scope="module")
def transcoders(tmp_path_factory, biased_gpt2):
    return random_sets.per_layer(tmp_path_factory.mktemp("set"), biased_gpt2[1], 3)


@pytest.fixture(scope="module")
def graph(transcoders):
    return trace(transcoders, PROMPT)


def test_influence_scores_and_effects_follow_their_formulas(graph):
    dense = graph.matrix.toarray().astype(float)
    shares = abs(dense) / abs(dense).sum(1, keepdims=True).clip(1e-30)
    weights = np.array([node.activation if node.kind == "logit" else 0 for node in graph.nodes])
    weights /= weights.sum()
    total = weights @ np.linalg.inv(np.eye(len(dense)) - shares)
    np.testing.assert_allclose([node.influence for node in graph.nodes], total - weights, atol=1e-6)
    tokens, errors = (total[graph.are(kind)].sum() for kind in ("embedding", "error"))
    assert graph.replacement == pytest.approx(tokens / (tokens + errors), abs=1e-5)
    assert graph.completeness == pytest.approx(
        (1 - shares[:, graph.are("error")].sum(1)) @ total / total.sum(), abs=1e-5
    )

    codes = np.array([node.activation if node.kind == "feature" else 1 for node in graph.nodes])
    effects = [node.direct_effect for node in graph.nodes] @ np.linalg.inv(np.eye(len(dense)) - dense / codes[:, None])
    np.testing.assert_allclose(graph.effects()[graph.are("feature")], effects[graph.are("feature")], atol=1e-4)


def test_faithfulness_is_measured_in_the_real_model(graph, biased_gpt2):
    model = biased_gpt2[0]

    def logit(*removed):
        with ExitStack() as hooks, torch.no_grad():
            for layer, position, vector in removed:
                change = torch.zeros(len(graph.tokens), 32).index_add(0, torch.tensor([position]), vector[None])
                hooks.enter_context(model.transformer.h[layer].mlp.register_forward_hook(lambda *a, c=change: a[2] - c))
            logits = model(torch.tensor([graph.token_ids])).logits[0, -1]
        return float(logits[graph.logits[0].index] - logits.mean())

    codes = {(node.layer, node.position, node.index): node.activation for node in graph.nodes if node.kind == "feature"}
    measured = []
    for layer, position, feature, *_ in graph.ablations:
        vector = codes[layer, position, feature] * random_sets.layer_weights(layer, skip=True)["W_dec"][feature]
        measured.append(logit((layer, position, vector)) - logit())
    assert len(measured) == 32
    np.testing.assert_allclose([each.measured for each in graph.ablations], measured, atol=1e-4)
    assert graph.faithfulness == pytest.approx(spearmanr(measured, [each.predicted for each in graph.ablations])[0])


@pytest.mark.parametrize("is_cross_layer", [False, True])
def test_features_of_several_layers_are_each_held_at_their_code(tmp_path, biased_gpt2, is_cross_layer):
    """An earlier change moves a later feature's code, so what is taken away is not its code in the graph."""
    model, folder = biased_gpt2
    written = (random_sets.cross_layer if is_cross_layer else random_sets.per_layer)(tmp_path, folder, 3)
    tracer = Tracer({each: load_sae(each) for each in members_of(str(written))})
    ids = tracer.ids_of(PROMPT)
    features = [node for node in tracer.unchecked_graph(ids).nodes if node.kind == "feature"][::2]
    changes = [Change(n.layer, n.position, n.index, at % 2 * 2 * n.activation) for at, n in enumerate(features)]
    owed = torch.zeros(3, len(ids), 32)

    def clamp(layer, module, inputs, output):
        weights = random_sets.layer_weights(layer, skip=not is_cross_layer)
        pre = inputs[0][0] @ weights["W_enc"] + weights["b_enc"]
        codes = pre * (pre > weights["threshold"])
        decoders = random_sets.later_decoders(layer, 3) if is_cross_layer else weights["W_dec"][:, None]
        for _, position, feature, code in (each for each in changes if each.layer == layer):
            owed[layer : layer + decoders.shape[1], position] += (code - codes[position, feature]) * decoders[feature]
        return output + owed[layer]

    with ExitStack() as hooks, torch.no_grad():
        for layer, block in enumerate(model.transformer.h):
            hooks.enter_context(block.mlp.register_forward_hook(partial(clamp, layer)))
        expected = model(torch.tensor([ids])).logits[0, -1].softmax(0)
    assert {change.layer for change in changes} == {0, 1, 2}
    torch.testing.assert_close(tracer.probabilities(ids, changes)[1], expected, atol=0, rtol=1e-4)


def test_a_last_features_direct_effect_is_the_real_logits_slope(graph, biased_gpt2):
    model = biased_gpt2[0]
    change = torch.zeros(32, requires_grad=True)
    with model.transformer.h[2].mlp.register_forward_hook(lambda module, inputs, output: output + change):
        logits = model(torch.tensor([graph.token_ids])).logits[0, -1]
    (slope,) = torch.autograd.grad(logits[graph.logits[0].index] - logits.mean(), change)
    last = [n for n in graph.nodes if (n.kind, n.layer, n.position) == ("feature", 2, len(graph.tokens) - 1)]
    decoder = random_sets.layer_weights(2, skip=True)["W_dec"]
    assert last
    for node in last:
        assert node.direct_effect == pytest.approx(node.activation * float(decoder[node.index] @ slope), abs=1e-4)


def test_pruning_keeps_the_influential_nodes_and_leaves_none_dangling(graph):
    pruned = graph.prune()
    kept = set(pruned.nodes)
    inner = sorted(graph.nodes, key=lambda node: -node.influence)
    enough = np.searchsorted(np.cumsum([node.influence for node in inner]), 0.8 * graph.influences.sum()) + 1
    assert {node for node in kept if node.kind in ("feature", "error")} <= set(inner[:enough])
    assert 0.9 * enough < len(kept) < len(graph.nodes)
    assert set(np.flatnonzero(pruned.are("feature"))) <= set(pruned.edges.source) & set(pruned.edges.target)
    places = [graph.nodes.index(node) for node in pruned.nodes]
    for source, target, weight in pruned.edges[::11]:
        assert graph.matrix[places[target], places[source]] == weight
    assert (pruned.replacement, pruned.faithfulness) == (graph.replacement, graph.faithfulness)


def test_with_many_features_the_most_influential_are_traced(graph, transcoders, monkeypatch):
    monkeypatch.setattr(attribution, "MOST_FEATURES", 60)
    monkeypatch.setattr(attribution, "_FEATURES_PER_ROUND", 16)
    monkeypatch.setattr(attribution, "MOST_EDGES_PER_NODE", 50)
    part = trace(transcoders, PROMPT)
    assert part.traced_features == 60 < part.active_features == graph.traced_features
    assert np.diff(part.matrix.indptr).max() <= 50
    whole = dict(zip(graph.ids(), range(len(graph.nodes)), strict=True))
    places = np.array([whole[name] for name in part.ids()])
    same = graph.matrix.toarray()[places[part.edges.target], places[part.edges.source]]
    np.testing.assert_allclose(part.edges.weight, same, atol=1e-5)
    assert set(np.argsort(-graph.influences * graph.are("feature"))[:15]) <= set(places)


def test_several_prompts_share_the_features_that_most_of_them_have(transcoders):
    prompts = [PROMPT, "rivo suta mine kalo", "mine mine kalo"]
    each = [
        {(n.layer, n.index) for n in trace(transcoders, own, 7).prune().nodes if n.kind == "feature"} for own in prompts
    ]
    shared = trace(transcoders, prompts, 7)
    found = {(node.layer, node.index): node.prompts for node in shared.nodes if node.kind == "feature"}
    assert found == {key: sum(key in own for own in each) for key in each[0] & (each[1] | each[2])}
    assert [own.prompt for own in shared.by_prompt] == prompts
    assert all(own.without_shared != own.probability for own in shared.by_prompt)
    assert shared.replacement == pytest.approx(np.mean([own.replacement for own in shared.by_prompt]))


def test_the_json_has_what_neuronpedias_schema_asks(graph, tmp_path):
    pruned = graph.prune()
    assert pruned.save(tmp_path / "Why?") == tmp_path / "Why?/index.html"
    saved = json.loads((tmp_path / "Why?/graph.json").read_text())
    assert saved.keys() == {"metadata", "qParams", "nodes", "links"}
    assert (saved["metadata"]["slug"], saved["metadata"]["prompt"]) == ("why-", PROMPT)
    assert {"scan", "prompt_tokens"} < saved["metadata"].keys()
    types = {
        "node_id": str,
        "feature": int,
        "layer": str,
        "ctx_idx": int,
        "feature_type": str,
        "jsNodeId": str,
        "clerp": str,
    }
    assert all(isinstance(node[key], kind) for node in saved["nodes"] for key, kind in types.items())
    ids = [node["node_id"] for node in saved["nodes"]]
    assert len(set(ids)) == len(ids)
    assert len(saved["links"]) == len(pruned.edges)
    assert {link[end] for link in saved["links"] for end in ("source", "target")} <= set(ids)
    for node, own in zip(saved["nodes"], pruned.nodes, strict=True):
        if own.kind == "feature":  # Cantor's pairing, undone
            diagonal = int(((8 * node["feature"] + 1) ** 0.5 - 1) / 2)
            index = node["feature"] - diagonal * (diagonal + 1) // 2
            assert (diagonal - index, index) == (own.layer, own.index)
    groups = supernodes(pruned)
    assert 5 <= len(groups) == len(saved["qParams"]["supernodes"]) <= 8
    assert all(len({pruned.nodes[at].position for at in group.members}) == 1 for group in groups)

    pruned.save(tmp_path / "Why?")
    with pytest.raises(PipelineError, match="is no graph that was saved before"):
        pruned.save(tmp_path)


def test_a_given_model_in_half_precision_is_traced_and_left_as_it_was(transcoders, biased_gpt2):
    model = transformers.AutoModelForCausalLM.from_pretrained(biased_gpt2[1], dtype=torch.bfloat16)
    check_sums(trace(transcoders, PROMPT, model=model))
    assert (model.config._attn_implementation, model.dtype) == ("sdpa", torch.bfloat16)


def test_what_cannot_be_traced_exactly_is_refused(transcoders, biased_gpt2, tmp_path):
    def refused(message, *arguments, **keywords):
        with pytest.raises(PipelineError, match=message):
            trace(*arguments, **keywords)

    model = transformers.AutoModelForCausalLM.from_pretrained(biased_gpt2[1])
    model.transformer.h[1].attn.c_proj.register_forward_hook(lambda module, inputs, output: output.tanh())
    refused("cannot be made linear exactly: a node's edges miss", transcoders, PROMPT, model=model)
    tiny_model("opt", tmp_path / "opt", ffn_dim=32)
    refused("of the family opt, which cannot", random_sets.per_layer(tmp_path / "set", tmp_path / "opt", 2), PROMPT)
    refused(r"has \d,\d+ tokens, and up to 1,024", transcoders, "kalo mine " * 600)
    refused("prompt is empty", transcoders, "")
    refused("tokens: .*Give one token", transcoders, PROMPT, "kalo mine suta")
    refused("2 targets for 3 prompts", transcoders, [PROMPT] * 3, [1, 2])
    layers = [load_sae(transcoders / f"layer_{layer}") for layer in range(3)]
    refused("no transcoder for layer 1", layers[::2], PROMPT)
    refused("both for layer 0", [layers[0], *layers], PROMPT)
    refused("need float32", [*layers[:2], layers[2].bfloat16()], PROMPT)
    stated = {"model_name": str(biased_gpt2[1]), "hook_name": "blocks.0.hook_resid_pre"}
    refused("is an SAE of width 32, and a graph needs", write_saelens(tmp_path / "sae", tensors(), **stated), PROMPT)


def test_a_set_is_traced_from_the_hub(graph, transcoders, hub):
    shutil.copytree(transcoders, hub.folder / hub.commit / "set")
    assert trace("hf://lab/sets/set", PROMPT).replacement == graph.replacement
