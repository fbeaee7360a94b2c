import sys

import pytest
import torch
from PIL import Image

from sae_pipeline import build, cli, load_sae
from sae_pipeline.config.finding import current_project
from sae_pipeline.config.loading import load_project
from sae_pipeline.engine.runtime import Runtime
from sae_pipeline_tests.orchestration.projects import flip_a_byte, with_arrays, with_pixels


@pytest.fixture
def command(monkeypatch, capsys, bench):
    """Runs `sae-pipeline` in the project's folder, and gives its exit status or error, and its output."""
    monkeypatch.chdir(bench.root)
    monkeypatch.setattr(Runtime().log, "handlers", [])
    level = Runtime().log.level

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["sae-pipeline", *arguments])
        with pytest.raises(SystemExit) as ended:
            cli.main()
        return ended.value.code, "".join(capsys.readouterr())

    yield run
    Runtime().log.setLevel(level)


def test_plan_build_verify_and_gc_in_a_projects_folder(command, bench):
    with_pixels(bench)
    assert "There is no store at" in command("verify")[0]
    status, output = command("plan")
    assert status == 0
    assert "memmaps/px/patches  not built yet (about 1,024 rows, " in output
    assert "9 to build: about" in output

    status, output = command("build")
    assert status == 0
    assert "s: held-out FVU 0." in output
    assert str(bench.store / "reports/s/index.html") in output
    assert "Building saes/s: first build" in output
    assert "DEBUG" not in output
    assert command("plan") == (0, "Everything is up to date.\n")

    flip_a_byte(bench.store / "evals/s/metrics.json")
    assert command("verify") == (1, "evals/s: metrics.json has changed bytes\nMaterialize '*' to repair these.\n")
    assert command("build", "--select", "evals/s")[0] == 0
    assert command("verify") == (0, "Every artifact is sound.\n")
    assert "Would free" in command("gc", "--dry-run")[1]
    assert "Freed" in command("gc")[1]


def test_keep_protects_a_version_for_good_and_dropping_one_is_logged(command, bench):
    def train(*values):
        output = ""
        for bench.settings["saes"]["s"]["k"] in values:
            bench.write()
            output += command("build", "--select", "*saes/s")[1]
        return output

    with_arrays(bench, keep_checkpoints=1)
    assert "Dropped" not in train(1)
    first = (bench.store / "saes/s").resolve()
    assert command("keep", "s") == (0, f"Keeping {first}\n")
    assert "Dropped" not in train(2)
    second = (bench.store / "saes/s").resolve()
    assert f"Warning: Dropped {second.name}, an earlier version of saes/s" in train(3, 4)
    assert not second.exists()

    del bench.settings["saes"]
    bench.write()
    assert f"Kept {first}, which `keep` protects." in command("gc", "--checkpoints")[1]
    assert [load_sae(path).k for path in first.parent.iterdir()] == [1]
    assert command("keep", "s", "--undo", "--version", first.name)[0] == 0
    command("gc", "--checkpoints")
    assert not first.parent.exists()


def test_init_writes_a_project_that_loads_and_never_overwrites_one(command, bench):
    assert command("init", "a folder/mine")[0] == 0
    file = bench.root / "a folder/mine/sae.yaml"
    assert list(load_project(file).saes) == ["text_topk"]
    assert (file.parent / "workspace.yaml").exists()
    assert "holds no .txt" in command("plan", "--project", str(file))[0]
    assert "exists already" in command("init", "a folder/mine")[0]


def test_the_starters_commented_settings_are_valid(command, bench):
    command("init", ".")
    first, rest = bench.file.read_text().split("\n", 1)
    bench.file.write_text(f"{first}\n" + rest.replace("\n  # ", "\n  ").replace("\n    # ", "\n    "))
    assert len(load_project(bench.file).saes) == 7


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["plan", "-p", "other.yaml"], "other.yaml"),
        (["build", "--device", "gpu"], "'gpu' is not known"),
        (["build", "--select", "saes/t"], "Did you mean 'saes/s'?"),
        (["keep", "ss"], "There is no saes/ss. Did you mean 's'?"),
        (["keep", "s"], "saes/s has not been built"),
        (["keep", "s", "--version", "7"], "saes/s has no version '7'"),
        (["join", "t", "--node", "1"], "There is no SAE or set 't'"),
        (["join", "s", "--node", "1"], "saes.s.cluster.nodes is 1"),
        (["export", "nowhere", "out", "--format", "sparsify"], "nowhere"),
        (["init", "sae.yaml"], "sae.yaml"),
    ],
)
def test_errors_are_one_message_without_a_traceback(command, bench, arguments, message):
    with_pixels(bench)
    error, output = command(*arguments)
    assert (error[:7], output) == ("Error: ", "")
    assert message in error


def test_a_dagster_home_that_cannot_be_opened_is_one_message(command, bench, monkeypatch):
    with_pixels(bench)
    monkeypatch.setenv("DAGSTER_HOME", str(bench.root / "absent"))
    assert command("build")[0].startswith(f"Error: DAGSTER_HOME: cannot open {bench.root / 'absent'}")


def test_build_takes_a_torch_device(bench):
    assert list(build(with_pixels(bench).file, "files/images", device=torch.device("cpu"))) == ["files/images"]


def test_a_missing_sae_project_is_an_error_and_never_the_demo(command, bench, monkeypatch):
    monkeypatch.setenv("SAE_PROJECT", "gone.yaml")
    assert "SAE_PROJECT names gone.yaml" in command("plan")[0]
    assert list(bench.root.iterdir()) == []


def test_without_a_project_it_is_the_demo_in_ordinary_folders(bench, monkeypatch, capsys):
    monkeypatch.chdir(bench.root)
    assert list(current_project().saes) == ["docs_topk", "photos_topk"]
    assert "this is the demo" in capsys.readouterr().err
    assert list(bench.root.iterdir()) == []

    build(select="files/docs,files/photos")
    data = bench.root / "sae-demo/data"
    train, val = ({tile.stem[:-3] for tile in data.glob(f"photos/{split}/*/*")} for split in ("train", "val"))
    assert val
    assert train.isdisjoint(val)
    assert all(photo in (data / "CREDITS.md").read_text() for photo in train | val)
    with Image.open(next(data.glob("photos/val/*/*"))) as tile:
        assert tile.mode == "RGB"

    (data / "docs/mine.txt").write_text("A file of my own.")
    build(select="files/docs")
    assert '"mine.txt"' in (bench.root / "sae-demo/artifacts/files/docs/files.jsonl").read_text()
