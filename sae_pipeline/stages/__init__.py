"""One module per kind of asset, each with a `STAGE`. Every module here is found by itself."""

import importlib
import pkgutil

from sae_pipeline.config.project import Project
from sae_pipeline.pipeline.graph import Pipeline


def pipeline_of(project: Project) -> Pipeline:
    modules = [importlib.import_module(found.name) for found in pkgutil.walk_packages(__path__, f"{__name__}.")]
    return Pipeline(project, [module.STAGE for module in modules if hasattr(module, "STAGE")])
