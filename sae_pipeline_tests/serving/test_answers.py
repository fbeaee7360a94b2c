"""The server's answers, against the Python API."""

import base64
import json
import socket
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
from typer.testing import CliRunner

from sae_pipeline import load_sae, open_features
from sae_pipeline.cli import app
from sae_pipeline.errors import ConfigError

TEXT = "kalo mine suta"
CHAT = [{"role": "user", "content": TEXT}]


@pytest.fixture
def probe(project):
    with load_sae(project.store / "saes/s").attach() as attached:
        yield attached


def written(response):
    texts = {}
    for line in map(json.loads, response.text.splitlines()):
        for side, piece in line.items():
            texts[side] = texts.get(side, "") + piece
    return texts


def check_firings(answer, top):
    assert [[number for number, _ in own] for own in answer["firings"]] == [[f.number for f in t.features] for t in top]
    assert answer["firings"][2][0][1] == pytest.approx(top[2].features[0].activation, rel=1e-3)
    assert answer["features"][str(top[2].features[0].number)]["label"] == top[2].features[0].label


@pytest.mark.parametrize("given", [{"text": TEXT}, {"chat": CHAT}])
def test_features_and_effects_are_those_of_the_probe(server, probe, given):
    (value,) = given.values()
    answer, top = server.tab("s").ask("features", **given), probe.top(value, 64)
    assert answer["tokens"] == [each.token for each in top]
    check_firings(answer, top)
    effects = server.tab("s").ask("attribute", **given)["effects"]
    wanted = probe.attribute(value, exact=12).ranked[0]
    assert effects[0] == [wanted.number, wanted.position, wanted.token, pytest.approx(wanted.effect, abs=1e-4)]


def test_a_picture_comes_back_as_the_model_sees_it(server, project):
    path = project.root / "images/red/image000.png"
    answer = server.tab("v").ask("features", picture=base64.b64encode(path.read_bytes()).decode())
    check_firings(answer, load_sae(project.store / "saes/v").attach().top(path, 64))
    assert (answer["grid"], answer["leading"], answer["tokens"]) == (4, 1, None)
    assert server.tab("v").ask("features", picture=answer["picture"]) == answer
    assert "not a JPEG" in server.tab("v").post("features", picture="aGVsbG8=").json()["error"]
    assert "no model that reads text" in server.tab("v").post("features", text=TEXT).json()["error"]


def test_tabs_that_steer_at_once_each_get_their_own_text(server, probe):
    steerings = [{3: 60.0}, {9: 60.0}, {}, {3: -60.0, 20: 5.0}] * 2
    plain = probe.generate(TEXT, 40, seed=4)
    wanted = []
    for steering in steerings:
        probe.steer(list(steering), list(steering.values()))
        wanted.append({"plain": plain} | ({"steered": probe.generate(TEXT, 40, seed=4)} if steering else {}))
        probe.reset()
    tab = server.tab("s")
    with ThreadPoolExecutor(len(steerings)) as pool:
        responses = list(pool.map(lambda each: tab.post("generate", text=TEXT, steering=each, seed=4), steerings))
    assert list(map(written, responses)) == wanted
    assert len({each.get("steered") for each in wanted}) == 4
    assert [next(iter(json.loads(line))) for line in responses[0].text.splitlines()[:2]] == ["plain", "steered"]
    assert dict(tab.ask("steer", wanted=3)["amounts"]) == pytest.approx(probe.steer(3), rel=1e-3)
    assert written(tab.post("generate", text=TEXT, seed=4)) == {"plain": plain}


@pytest.mark.parametrize(
    ("question", "values", "said"),
    [
        ("features", {"text": "a" * 10_001}, "the limit is 10,000"),
        ("features", {"text": "Z " * 400}, "the limit is 512"),
        ("features", {"text": "Z " * 100}, "takes 128"),
        ("features", {}, "one of `text`"),
        ("generate", {"text": TEXT, "steering": {64: 1}}, "numbered from 0 to 63"),
        ("generate", {"text": TEXT, "new_tokens": 201}, "new_tokens"),
        ("attribute", {"text": TEXT, "target": TEXT}, "Give one token"),
        ("name", {"feature": 64, "label": "x"}, "no feature 64"),
        ("name", {"feature": 1, "label": "two\nlines"}, "label"),
    ],
)
def test_a_bad_question_is_told_why(server, question, values, said):
    response = server.tab("s").post(question, **values)
    assert (response.status_code, said in response.json()["error"]) == (400, True)


def test_only_its_own_pages_with_the_token_are_answered(server):
    data = "/reports/s/data/summary.js"
    assert server.origin.startswith("http://127.0.0.1:")
    assert server.client.get(data).headers["cross-origin-resource-policy"] == "same-origin"
    with httpx.Client(base_url=server.origin, trust_env=False) as stranger:
        asked = [stranger.get(data), stranger.get("/?token=wrong"), stranger.post("/api/s/names", json={})]
    assert [each.status_code for each in asked] == [401, 401, 401]
    for status, headers in [
        (400, {"Host": "example.org"}),
        (400, {"Host": "localhost.example.org:80"}),
        (403, {"Origin": "http://127.0.0.1:1"}),
        (403, {"Origin": "null"}),
        (403, {"Sec-Fetch-Site": "same-site", "Sec-Fetch-Dest": "script"}),
        (200, {"Host": "localhost:9000", "Origin": "http://localhost:9000"}),
    ]:
        assert server.client.get(data, headers=headers).status_code == status
    for path in ("/reports/s/%2e%2e/%2e%2e/%2e%2e/sae.yaml", "/reports/%2e%2e/sae.yaml", "/site/%2e%2e/pages.py"):
        assert server.client.get(path).status_code == 404


def test_a_large_request_is_refused_before_its_body_is_sent(server):
    ((cookie, token),) = server.client.cookies.items()
    head = f"POST /api/s/features HTTP/1.1\r\nHost: localhost\r\nCookie: {cookie}={token}\r\n"
    for length, status in (("Content-Length: 20000001", b"413"), ("Transfer-Encoding: chunked", b"411")):
        with socket.create_connection(("127.0.0.1", server.client.base_url.port), timeout=30) as connection:
            connection.sendall(f"{head}{length}\r\n\r\n".encode())
            assert connection.recv(64).split()[1] == status


def test_a_busy_port_and_an_unbuilt_project_are_named(server, project, text_bench):
    with pytest.raises(ConfigError, match="Choose another with --port"):
        CliRunner().invoke(
            app, ["serve", "-p", str(project.file), "--port", server.client.base_url.port], catch_exceptions=False
        )
    with pytest.raises(ConfigError, match="has no report yet"):
        CliRunner().invoke(app, ["serve", "-p", str(text_bench.write().file)], catch_exceptions=False)


def test_a_name_is_found_at_once_and_survives_a_rebuild_which_is_picked_up(server, project):
    tab, file = server.tab("s"), project.root / "s.labels.yaml"
    file.write_text("# Mine\n")
    for label in ("first try", "<b>grief</b>"):
        assert tab.ask("name", feature=5, label=label)["names"] == {"5": label}
    assert tab.ask("search", query="grief")["order"][0] == 5
    assert file.read_text() == f'# Mine\n5@{open_features(project.store / "features/s")[5].id}: "<b>grief</b>"\n'
    assert project.build() == ["labels/s", "reports/s"]
    assert open_features(project.store / "features/s")[5].label == "<b>grief</b>"
    assert tab.post("name", feature=6, label="of the old page").status_code == 409
    assert server.tab("s").ask("search", query="sadness")["order"] == [5]

    project.settings["saes"]["s"]["seed"] = 1
    before = server.tab("s").ask("features", text=TEXT)
    project.build("saes")
    assert server.tab("s").ask("features", text=TEXT) == before  # its report is still that of the old SAE
    project.build()
    check_firings(server.tab("s").ask("features", text=TEXT), load_sae(project.store / "saes/s").attach().top(TEXT, 64))
