from pathlib import Path

import pytest

from sae_pipeline.config.finding import find_project
from sae_pipeline.config.loading import load_project
from sae_pipeline.errors import ConfigError

PROJECT = """\
datasets:
  books:
    kind: text
    path: data/bücher
    tokenizer: some/tokenizer
activations:
  lm:
    dataset: books
    model: some/model
    sites:
      resid: transformer.h.2
saes:
  first:
    data: lm/resid
    lr: 3e-4
    rows: 1e6
"""


@pytest.fixture
def load(tmp_path):
    def load(text):
        (tmp_path / "sae.yaml").write_bytes(text.encode() if isinstance(text, str) else text)
        return load_project(tmp_path / "sae.yaml")

    return load


@pytest.mark.parametrize(
    "saved",
    [
        PROJECT.encode(),
        PROJECT.encode("utf-8-sig"),
        PROJECT.replace("\n", "\r\n").encode("utf-8-sig"),
        PROJECT.replace("\n", "\r").encode(),
        PROJECT.encode("utf-16"),
        PROJECT.encode("cp1252"),
        PROJECT.replace("  ", "\xa0\xa0").replace(": ", ":\t").encode(),
        PROJECT.replace("1e6", "1_000_000").replace("3e-4", "0.0003").encode(),
        PROJECT.replace("data/", "data\\").encode(),
    ],
    ids=["plain", "bom", "crlf", "cr", "utf-16", "cp1252", "pasted", "numbers", "backslash"],
)
def test_reads_the_file_as_people_save_it(load, tmp_path, saved):
    project = load(saved)
    assert project.saes["first"].lr == 0.0003
    assert repr(project.saes["first"].rows) == "1000000"
    assert project.path(project.datasets["books"].path) == tmp_path / "data" / "bücher"


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("datasets:", "dataset:", r"dataset: unknown key. Did you mean 'datasets'"),
        ("tokenizer:", "tokeniser:", r"datasets.books.tokeniser: unknown key. Did you mean 'tokenizer'"),
        ("kind:", "knd:", r"datasets.books.knd: unknown key. Did you mean 'kind'"),
        ("kind: text", "kind: txt", r"datasets.books.kind: .*Did you mean 'text'"),
        ("kind: text", "kind: text\n    max_tokens: 9", r"datasets.books: `max_tokens` must be at least"),
        ("kind: text", "kind: text\n    encoding: klingon", r"datasets.books.encoding: 'klingon' is not"),
        ("kind: text", "kind: text\n    val_fraction: 5", r"datasets.books.val_fraction: .*less than 1"),
        ("    kind: text\n", "", r"datasets.books.kind: this key is required"),
        ("data/bücher", "true", r"datasets.books.path: expected text.*quotes"),
        ("    sites:", "    shards: run\n    sites:", r"activations.lm: give only one of `model` and `shards`"),
        ("lr: 3e-4", "groups: [0.5]", r"saes.first: `groups` has no effect on topk"),
        ("lr: 3e-4", "groups: [0.5, 0.5]\n    architecture: matryoshka", r"saes.first: `groups` must sum to less"),
        ("lr: 3e-4", "levels: [99]\n    latents: 64\n    architecture: nested_topk", r"`levels` cannot exceed"),
        ("model:", "modle:", r"activations.lm.modle: unknown key. Did you mean 'model'"),
        ("dataset: books", "dataset: book", r"activations.lm.dataset: .*Did you mean 'books'"),
        ("transformer.h.2", "{module: h, signal: dif}", r"activations.lm.sites.resid.signal: .*Did you mean 'diff'"),
        ("lm/resid", "lm/resd", r"saes.first.data: .*Did you mean 'lm/resid'"),
        ("1e6", "many", r"saes.first.rows: .*integer.*'many'"),
        ("1e6", "1.5", r"saes.first.rows: .*integer"),
        ("1e6", "true", r"saes.first.rows: expected a number"),
        ("first:", "my-sae:", r"saes.my-sae: .*letters, digits and underscores"),
        ("first:", "a" * 300 + ":", r"over 200 characters"),
        ("  lm:", "  books:", r"activations.books: a dataset has this name too"),
        ("rows: 1e6", "lr: 1", r"line 16: the key saes.first.lr is repeated \(first on line 15\)"),
        ("    lr", "\tlr", r"line 15: .*not tabs"),
        ("datasets:", "```yaml\ndatasets:", r"line 1: .*Remove the backticks"),
        ("data/bücher", ".", r"store: .*inside the raw folder of datasets.books"),
        ("1e6", "!!python/object/apply:os.getcwd []", r"line 16: not valid YAML"),
        ("1e6", "!!bool perhaps", r"not valid YAML"),
    ],
)
def test_an_error_names_the_key_and_the_fix(load, old, new, message):
    with pytest.raises(ConfigError, match=message) as raised:
        load(PROJECT.replace(old, new, 1))
    assert "sae.yaml" in str(raised.value)


@pytest.mark.parametrize("text", ["", "# nothing yet\n", "datasets:\nsaes:\n"])
def test_every_section_is_optional(load, tmp_path, text):
    project = load(text)
    assert (project.datasets, project.saes, project.store_path) == ({}, {}, tmp_path / "artifacts")


def test_home_expands(load):
    assert load("store: ~/saes").store_path == Path.home() / "saes"


def test_merged_keys_can_be_overridden(load):
    project = load(PROJECT.replace("first:", "first: &base") + "  second: {<<: *base, lr: 1e-3}\n")
    assert (project.saes["second"].lr, project.saes["second"].rows) == (0.001, 10**6)


def test_one_mebibyte_is_the_limit(load):
    assert not load("#" * 2**20).saes
    with pytest.raises(ConfigError, match="1 MiB"):
        load("#" * (2**20 + 1))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n},' * 9}]\n" for n in range(12)), "aliases expand"),
        (f"store: [&a {'x' * 20_000}, {'*a,' * 1000}]", "aliases expand"),
        ("store: &a [*a]", "alias contains itself"),
        ("store: " + "[" * 700, "levels deep"),
    ],
    ids=["many values", "long values", "cycle", "depth"],
)
def test_expansion_is_bounded(load, text, message):
    with pytest.raises(ConfigError, match=message):
        load(text)


def test_a_sweep_becomes_siblings(load):
    saes = load(PROJECT + "    sweep: {k: [16, 32], seed: [0], lr: [3e-4]}\n").saes
    assert {name: (sae.k, sae.rows) for name, sae in saes.items()} == {
        "first__k16__seed0__lr0p0003": (16, 10**6),
        "first__k32__seed0__lr0p0003": (32, 10**6),
    }


def test_a_sweep_holds_up_to_a_thousand(load):
    assert len(load(PROJECT + f"    sweep: {{seed: {list(range(100))}, k: {list(range(1, 11))}}}\n").saes) == 1000


@pytest.mark.parametrize(
    ("sweep", "message"),
    [
        (f"{{seed: {list(range(1001))}}}", "1,001 variants is over the limit of 1,000"),
        ("{sed: [1]}", "saes.first.sweep.sed: unknown key. Did you mean 'seed'"),
        ("{k: 16}", "saes.first.sweep.k: expected a list"),
        ("{k: [16, 16.0]}", "same name"),
        ("{k: [0]}", "saes.first__k0.k: .*greater than 0"),
        ("{lr: [!!float .inf]}", "finite"),
    ],
    ids=["limit", "key", "scalar", "twice", "value", "infinite"],
)
def test_a_wrong_sweep_is_refused(load, sweep, message):
    with pytest.raises(ConfigError, match=message):
        load(PROJECT + f"    sweep: {sweep}\n")


def test_finding_the_project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert find_project() is None
    Path("sae.yaml").touch()
    assert find_project() == Path("sae.yaml")
    monkeypatch.setenv("SAE_PROJECT", "other.yaml")
    with pytest.raises(ConfigError, match=r"SAE_PROJECT names other\.yaml"):
        find_project()
    Path("other.yaml").touch()
    assert find_project() == Path("other.yaml")


def test_many_sweeps_are_bounded_too(load, monkeypatch):
    monkeypatch.setattr("sae_pipeline.config.loading.MAX_SAES", 3)
    with pytest.raises(ConfigError, match=r"saes\.second: this passes the limit of 3 SAEs"):
        load(PROJECT + "  second: {data: lm/resid, sweep: {seed: [0, 1, 2]}}\n")


@pytest.mark.parametrize("text", ["001", "0123456", "1.10", "1e3", "607e307", "0x10", "1_000", "2024-01-01", "no", "="])
def test_text_keys_keep_their_text(load, text):
    edited = PROJECT.replace("data/bücher", f"{text}\n    revision: {text}").replace("transformer.h.2", text)
    project = load(
        edited.replace(
            "saes:", f"  a: {{arrays: {{x: {text}}}}}\n  t: {{shards: [{text}], sites: {{x: {text}}}}}\nsaes:"
        )
    )
    dataset, (lm, arrays, tars) = project.datasets["books"], project.activations.values()
    found = dataset.path, dataset.revision, lm.sites["resid"].module, arrays.arrays["x"].path, tars.sites["x"].module
    assert {*found, *tars.shards} == {text}


def test_numbers_stay_plain_numbers(load):
    sae = load(PROJECT + "    k: 010\n    architecture: mine:Sae\n    options: {a: 1, b: [2.5]}\n").saes["first"]
    assert (type(sae.k), sae.k, sae.settings()["options"]) == (int, 10, {"a": 1, "b": [2.5]})
