import json

import litdata
import pytest
import torch
from transformers import AutoModelForCausalLM

from sae_pipeline import load_sae, open_dataset
from sae_pipeline.config.activations import ROLES
from sae_pipeline.datasets.chat.messages import as_messages
from sae_pipeline.datasets.chat.template import ChatTemplate
from sae_pipeline.errors import ConfigError
from sae_pipeline_tests.activations.references import assert_rows_equal
from sae_pipeline_tests.datasets.contents import built, items
from sae_pipeline_tests.models.zoo import QUICK_SAE
from testbed import tiny

TALKS = [tiny.conversation(seed) for seed in range(24)]


@pytest.fixture
def chat(bench):
    """Sets `bench` up, and returns the tokenizer."""
    (bench.root / "chat").mkdir()
    (bench.root / "chat/a.jsonl").write_text("\n".join(json.dumps({"messages": talk}) for talk in TALKS))
    bench.settings = {
        "datasets": {"chat": {"kind": "chat", "path": "chat", "context": 128, "val_fraction": 0.25}},
        "activations": {
            "lm": {"dataset": "chat", "model": "lm", "dtype": "float32", "sites": {"x": "transformer.ln_f"}}
        },
        "saes": {"s": {"data": "lm/x", **QUICK_SAE}},
    }
    return tiny.save_chat_model(bench.root / "lm")


def own_ids(tokenizer, talk, **options):
    return tuple(tokenizer.apply_chat_template(talk, **options)["input_ids"])


def test_both_forms_give_the_tokenizers_own_ids(bench, chat):
    found = items(built(bench, "chat"))
    assert sorted(found["train"] + found["val"]) == sorted(own_ids(chat, talk) for talk in TALKS)
    stock = litdata.StreamingDataset(str(bench.store / "datasets/chat/val"))
    assert sorted(tuple(item["input_ids"].tolist()) for item in stock) == sorted(found["val"])
    names = {"user": "human", "assistant": "gpt", "system": "system"}
    records = [{"conversations": [{"from": names[t["role"]], "value": t["content"]} for t in talk]} for talk in TALKS]
    (bench.root / "share.json").write_text(json.dumps([*records, {"conversations": [{"from": "cat", "value": ""}]}]))
    assert items(built(bench, "chat", path="share.json")) == found
    assert "record 25, 'conversations' has a turn with the role 'cat'" in bench.manifest("datasets/chat")["warnings"][0]


def test_long_conversations_are_cut_and_counted(bench, chat):
    context = sorted(len(own_ids(chat, talk)) for talk in TALKS)[8]
    for fraction in (0.25, 0):
        found = items(built(bench, "chat", context=context, val_fraction=fraction))
        assert sorted(found["train"] + found["val"]) == sorted(own_ids(chat, talk)[:context] for talk in TALKS)
        assert bench.manifest("datasets/chat")["details"]["cut"] == sum(len(own_ids(chat, t)) > context for t in TALKS)
    assert 200 - context < sum(map(len, items(built(bench, "chat", max_tokens=200))["train"])) <= 200


TEMPLATES = {
    "headers": tiny.CHAT_TEMPLATE,
    "no BOS": tiny.CHAT_TEMPLATE.replace("{{ bos_token }}", ""),
    "two": tiny.CHAT_TEMPLATE.replace("{{ bos_token }}", "{{ bos_token * 2 }}Today is {{ strftime_now('%Y') }}.\n"),
    "system inside the user's turn": "{% for t in messages[1:] %}{% if t.role == 'user' %}[INST]\n{% if loop.first %}"
    "{{ messages[0].content }}\n\n{% endif %}{{ t.content }}\n[/INST]\n"
    "{% else %}{{ t.content }}<|done|>{% endif %}{% endfor %}",
    "drops thoughts": tiny.CHAT_TEMPLATE.replace("turn.content", "turn.content.split('</think>')[-1]"),
}


@pytest.mark.parametrize("name", TEMPLATES)
def test_each_token_gets_its_turns_role_and_there_is_one_bos(chat, name):
    said = [("system", "user"), ("user", "assistant\nkalo"), ("assistant", "<think>no</think>kalo é"), ("user", "user")]
    chat.chat_template = TEMPLATES[name]
    template = ChatTemplate(chat, "")
    ((ids, roles),) = template.encode([template.render(as_messages([{"role": r, "content": c} for r, c in said]))])
    assert (ids[0], (ids == chat.bos_token_id).sum()) == (chat.bos_token_id, 1)
    for role in ("system", "user", "assistant"):
        expected = "".join(content for speaker, content in said if speaker == role)
        expected = expected.split("</think>")[-1] if name == "drops thoughts" else expected
        assert chat.decode(ids[roles == ROLES.index(role)].tolist()).replace("<|done|>", "") == expected
    assert ("2024" in chat.decode(ids.tolist())) == (name == "two")


def test_roles_pick_the_rows_and_the_report_and_attach_know_them(bench, chat):
    bench.settings["activations"]["lm"]["roles"] = ["assistant"]
    bench.build()
    model, windows = (
        AutoModelForCausalLM.from_pretrained(bench.root / "lm"),
        open_dataset(bench.store / "datasets/chat"),
    )
    positions = assert_rows_equal(bench, "lm/x", "chat", lambda ids: model.transformer(ids[None])[0][0])
    replies = {talk[-1]["content"] for talk in TALKS}
    assert all(chat.decode(windows[item][places]) in replies for item, places in positions.items())
    assert bench.manifest("evals/s")["details"]["metrics"]["ce_clean"] > 0
    assert '"assistant"' in next((bench.store / "reports/s").rglob("contexts-0*")).read_text()
    with load_sae(bench.store / "saes/s").attach() as attached:
        ids = torch.tensor(own_ids(chat, TALKS[0]))
        assert chat.decode(ids[attached.codes(TALKS[0])[0].any(1)]) == TALKS[0][-1]["content"]
        assert attached.token_ids(TALKS[0][:-1])[0].tolist() == list(
            own_ids(chat, TALKS[0][:-1], add_generation_prompt=True)
        )
        assert attached.token_ids(chat.decode(ids))[0].tolist() == ids.tolist()
        clean = attached.run([TALKS[0]])
        attached.clamp(0, 50)
        assert chat.decode(ids[(attached.run([TALKS[0]]) != clean)[0].any(1)]) == TALKS[0][-1]["content"]


def test_added_special_tokens_give_no_rows(bench, chat):
    bench.build("memmaps")
    model, windows = (
        AutoModelForCausalLM.from_pretrained(bench.root / "lm"),
        open_dataset(bench.store / "datasets/chat"),
    )
    positions = assert_rows_equal(bench, "lm/x", "chat", lambda ids: model.transformer(ids[None])[0][0])
    assert all(
        chat.decode(windows[i][p]) == chat.decode(windows[i], skip_special_tokens=True) for i, p in positions.items()
    )


def test_the_template_comes_from_the_model_that_has_one_and_an_edit_is_noticed(bench, chat):
    tiny.save_chat_model(bench.root / "base", None)
    sets = bench.settings["activations"]
    bench.settings["activations"] = {"base": sets["lm"] | {"model": "base"}} | sets
    before = built(bench, "chat")
    (bench.root / "lm/chat_template.jinja").write_text(TEMPLATES["two"])
    assert built(bench, "chat") != before
    with pytest.raises(ConfigError, match=r"datasets\.chat\.tokenizer: .*base has no chat template"):
        built(bench, "chat", tokenizer="base")
