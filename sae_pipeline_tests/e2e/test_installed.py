import shutil
import site
import sys
from pathlib import Path

import pytest

from sae_pipeline_tests.e2e.processes import MATERIALIZE, dagster_home, run
from testbed import tiny

pytestmark = pytest.mark.slow
CHECKOUT = Path(__file__).parents[2]


def install(source, folder):
    """A new environment that has only our package of its own, and finds the dependencies in this one."""
    run([sys.executable, "-m", "venv", "--without-pip", folder])
    python = folder / "bin" / "python"
    run([sys.executable, "-m", "pip", "--python", python, "install", "--no-deps", source])
    # A folder named in a .pth file is searched, but its own .pth files, such as an editable install's, are not read.
    (packages,) = folder.glob("lib/*/site-packages")
    (packages / "dependencies.pth").write_text("\n".join(site.getsitepackages()))
    return python, packages / "sae_pipeline"


def files_of(package):
    return {
        path.relative_to(package)
        for path in package.rglob("*")
        if path.is_file() and path.suffix[:3] not in (".py", ".nb")
    }


@pytest.mark.parametrize("form", ["wheel", "git"])
def test_installed_it_goes_from_init_to_a_report(form, tmp_path, gpt2):
    copy = tmp_path / "source"
    shutil.copytree(CHECKOUT / "sae_pipeline", copy / "sae_pipeline", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", ".gitignore"):
        shutil.copy(CHECKOUT / name, copy)
    if form == "wheel":
        run([sys.executable, "-m", "pip", "wheel", "--no-deps", "--wheel-dir", tmp_path, copy])
        (source,) = tmp_path.glob("*.whl")
    else:
        identity = ["-c", "user.name=Test", "-c", "user.email=test@example.org", "-c", "commit.gpgsign=false"]
        for arguments in (["init"], ["add", "."], [*identity, "commit", "-m", "Copy"]):
            run(["git", *arguments], copy)
        source = f"git+{copy.as_uri()}"
    python, package = install(source, tmp_path / "environment")
    assert files_of(package) == files_of(copy / "sae_pipeline")
    shutil.rmtree(copy)

    project, environment = tmp_path / "mine", dagster_home(tmp_path / "home")
    environment.pop("PYTHONPATH", None)
    run([python.with_name("sae-pipeline"), "init", project], tmp_path, environment)
    assert run([python, "-c", "import sae_pipeline as s; print(*s.__path__)"], project, environment) == f"{package}\n"
    tiny.write_texts(project / "data" / "text", range(8), size=1000)
    settings = (project / "sae.yaml").read_text().replace("distilbert/distilgpt2", str(gpt2))
    (project / "sae.yaml").write_text(settings.replace("context: 128", "context: 32").replace("k: 32", "k: 4"))
    if form == "wheel":
        run([python, "-m", "dagster", *MATERIALIZE[1:]], project, environment)
    else:  # the same assets, without a process for each
        run([python.with_name("sae-pipeline"), "build"], project, environment)
    report = project / "artifacts" / "reports" / "text_topk"
    assert "text_topk" in (report / "index.html").read_text()
    assert list(report.rglob("style.css"))
