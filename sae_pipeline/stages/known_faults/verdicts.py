"""Which artifacts of earlier releases are known to be wrong, and so are built again. It imports no torch."""

from collections.abc import Callable

from sae_pipeline.activations.details import MemmapDetails
from sae_pipeline.config.imported_sets import ArraySet, ShardSet
from sae_pipeline.config.project import Project
from sae_pipeline.datasets.details import DatasetDetails
from sae_pipeline.engine.store import durable
from sae_pipeline.engine.store.artifact import Artifact
from sae_pipeline.engine.store.manifest import FORMAT, check_format
from sae_pipeline.engine.store.store import NOTE_FORMAT, Store


def known_fault(stored: Artifact, project: Project) -> str | None:
    """What the release did wrong, for a version whose settings and data are still the project's."""
    if stored.manifest.format >= FORMAT:
        return None
    stage, _, name = stored.manifest.key.partition("/")
    if stage == "datasets":
        return _unfit_for_readers(stored, project, name) or _once(
            stored, project, lambda: _dataset_fault(stored, project, name)
        )
    if stage == "shards":
        return _once(stored, project, lambda: _set_fault(stored, project, name))
    if stage == "memmaps":
        return _memmap_fault(stored, project, name.partition("/")[0])
    if stage == "features":
        return _features_fault(project, name)
    if stage in ("evals", "reports") and _was_measured_in_bfloat16(project, name):
        return "measured the effect on the model in bfloat16"
    return None


def _unfit_for_readers(dataset: Artifact, project: Project, name: str) -> str | None:
    """It has no index of its records, which is a fault only for those who need one."""
    if any(name in project.datasets_of(study) for study in project.studies):
        return "did not keep the numbers of its records, which a study needs"
    takes_documents = any(each.takes_documents(project.datasets[name].kind) for each in project.readers(name))
    if takes_documents and sum(dataset.manifest.counts.values()) > DatasetDetails.of(dataset).units:
        return "gave a row for each window of a long text, and not one for the text"
    return None


def _once(stored: Artifact, project: Project, look: Callable[[], str | None]) -> str | None:
    """Looking reads the data, which is too slow for every tick. So even `plan` leaves the verdict in the cache."""
    store = Store(project.store_path)
    path = store.cache(f"migration/{stored.manifest.key}-{stored.manifest.fingerprint}.json")
    verdict = durable.read_json(path)
    if verdict:
        check_format(verdict["format"], NOTE_FORMAT, path)
        return verdict["fault"] or None
    fault = look()
    if not store.read_only:
        durable.write_json(path, {"format": NOTE_FORMAT, "fault": fault})
    return fault


def _dataset_fault(stored: Artifact, project: Project, name: str) -> str | None:
    from sae_pipeline.stages.known_faults.datasets import dataset_fault

    return dataset_fault(stored, project, name)


def _set_fault(stored: Artifact, project: Project, name: str) -> str | None:
    from sae_pipeline.stages.known_faults.rows import set_fault

    return set_fault(stored, project, name)


def _array_fault(stored: Artifact, project: Project) -> str | None:
    from sae_pipeline.stages.known_faults.rows import array_fault

    return array_fault(stored, project)


def _memmap_fault(stored: Artifact, project: Project, name: str) -> str | None:
    if isinstance(project.activations[name], ShardSet) and "record_keys.npy" not in stored.manifest.files:
        return "did not keep the keys of its records"
    if isinstance(project.activations[name], ArraySet):
        return _once(stored, project, lambda: _array_fault(stored, project))
    return None


def _was_measured_in_bfloat16(project: Project, name: str) -> bool:
    """`name` is an SAE's or a sweep's. Evaluation ran the model in the precision of the harvest."""
    saes = [project.saes[each] for each in project.sweeps.get(name, [name])]
    sites = {site for sae in saes if sae.eval_items for site in sae.sites}
    memmaps = filter(None, (Store(project.store_path).current(f"memmaps/{site}") for site in sites))
    return any(MemmapDetails.of(memmap).source.get("precision") == "bfloat16" for memmap in memmaps)


def _features_fault(project: Project, name: str) -> str | None:
    datasets = (project.activations[each.partition("/")[0]].dataset_name() for each in project.saes[name].sources)
    kinds = {project.datasets[dataset].kind if dataset else "imported" for dataset in datasets}
    if len(kinds - {"text", "chat"}) > 1:
        return "mixed pictures, prompts and imported rows in one feature's samples"
    return None
