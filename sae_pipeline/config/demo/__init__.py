"""The packaged demo."""

from sae_pipeline.config.finding import DEMO_FOLDER
from sae_pipeline.config.project import Project


def prepare(project: Project) -> None:
    """Writes the demo's project file and data, if that is the project and they are not there yet."""
    if project.root.name == DEMO_FOLDER and not project.file.exists():
        from sae_pipeline.config.demo.data import write_demo

        write_demo(project.root)
