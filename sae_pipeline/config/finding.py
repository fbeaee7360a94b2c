"""Which project file is meant when none is named."""

import multiprocessing
import os
import sys
from pathlib import Path

from sae_pipeline.config.loading import load_project, parse_project
from sae_pipeline.config.project import Project
from sae_pipeline.config.yaml_reader import read_yaml
from sae_pipeline.errors import ConfigError

DEMO_FOLDER = "sae-demo"
_PACKAGED_DEMO = Path(__file__).parent / "demo" / "sae.yaml"


def find_project() -> Path | None:
    """`$SAE_PROJECT`, else `./sae.yaml`, else None."""
    named = os.environ.get("SAE_PROJECT")
    if named:
        path = Path(named).expanduser()
        if not path.exists():
            raise ConfigError(f"SAE_PROJECT names {path}, which does not exist. Correct or unset the variable.")
        return path
    return Path("sae.yaml") if Path("sae.yaml").exists() else None


def current_project(path: str | os.PathLike[str] | None = None) -> Project:
    """The given file, else the one that is found, else the demo."""
    found = path or find_project()
    if found:
        return load_project(found)
    if multiprocessing.parent_process() is None:  # every step's process loads the project too
        notice = f"There is no ./sae.yaml and no $SAE_PROJECT, so this is the demo, in ./{DEMO_FOLDER}/."
        print(notice, file=sys.stderr)
    return demo_project()


def existing_project(path: str | os.PathLike[str] | None = None) -> Project:
    """For commands that only look at a project, and so must not write the demo."""
    if not (path or find_project() or Path(DEMO_FOLDER, "sae.yaml").exists()):
        raise ConfigError(
            "There is no ./sae.yaml and no $SAE_PROJECT. Go to your project's folder, or name its file with --project. "
            "`sae-pipeline init DIR` starts a project, and `sae-pipeline demo` builds the demo."
        )
    return current_project(path)


def demo_project() -> Project:
    """Writes nothing: its first step does that."""
    file = Path(DEMO_FOLDER, "sae.yaml").absolute()
    if file.exists():
        return load_project(file)
    return parse_project(read_yaml(_PACKAGED_DEMO), file)
