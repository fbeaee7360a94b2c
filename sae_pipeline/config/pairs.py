"""Which sites may pair, as far as the project file tells. Rows that are misaligned would train, and look plausible."""

from sae_pipeline.config.activations import HarvestedSet
from sae_pipeline.config.project import Project
from sae_pipeline.errors import ConfigError

_TOKEN_POLICY = ("positions", "sample_positions", "keep", "roles", "timesteps", "steps", "inference_steps")


def check_pair(first: str, second: str, project: Project, where: str) -> None:
    names = [site.partition("/")[0] for site in (first, second)]
    if names[0] != names[1] and (reason := _obstacle(names, project)):
        raise ConfigError(f"{where}: {first} and {second} do not pair, since {reason}.")


def _obstacle(names: list[str], project: Project) -> str | None:
    one, other = (project.activations[name] for name in names)
    if not isinstance(one, HarvestedSet) or not isinstance(other, HarvestedSet):
        return "imported rows pair only within their set. Import both as sites of one set"
    if one.dataset != other.dataset:
        return f"they ran the datasets {one.dataset} and {other.dataset}. Give both sets the same `dataset`"
    is_drawn = one.sample_positions or one.timesteps or project.datasets[one.dataset].kind == "prompts"
    keys = [*_TOKEN_POLICY, "cache"]
    if is_drawn:
        keys.append("seed")
    for key in keys:
        values = [getattr(each, key) for each in (one, other)]
        if key in ("keep", "roles"):
            values = [set(value or ()) for value in values]
        if values[0] != values[1]:
            return f"activations.{names[0]} and activations.{names[1]} differ in `{key}`. Give both the same"
    return None
