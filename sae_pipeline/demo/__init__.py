"""The packaged demo, which is the project when there is no other."""

import multiprocessing
import os
import sys
from pathlib import Path

from sae_pipeline.config.loading import find_project, load_project, parse_project
from sae_pipeline.config.project import Project
from sae_pipeline.config.yaml_reader import read_yaml

FOLDER = "sae-demo"
PACKAGED = Path(__file__).with_name("sae.yaml")


def demo_project() -> Project:
    """Writes nothing: its first step does that."""
    file = Path(FOLDER, "sae.yaml").absolute()
    return load_project(file) if file.exists() else parse_project(read_yaml(PACKAGED), file)


def current_project(path: str | os.PathLike[str] | None = None) -> Project:
    """The given file, else `$SAE_PROJECT`, else `./sae.yaml`, else the demo."""
    if found := path or find_project():
        return load_project(found)
    if multiprocessing.parent_process() is None:  # every step's process loads the project too
        print(f"There is no ./sae.yaml and no $SAE_PROJECT, so this is the demo, in ./{FOLDER}/.", file=sys.stderr)
    return demo_project()


def prepare(project: Project) -> None:
    """Writes the demo's project file and data, if that is the project and they are not there yet."""
    if project.root.name == FOLDER and not project.file.exists():
        from sae_pipeline.demo.data import write_demo

        write_demo(project.root)
