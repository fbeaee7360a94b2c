"""The step that brings in an SAE which was trained elsewhere."""

from typing import TYPE_CHECKING

from sae_pipeline.errors import ConfigError, PipelineError
from sae_pipeline.pipeline.stage import Build
from sae_pipeline.stages.training_step import check_pairs, judge_draft, named_site

if TYPE_CHECKING:
    from sae_pipeline.stages.saes import CheckpointNode


def checkpoint_step(build: Build, node: "CheckpointNode") -> None:
    from sae_pipeline.evaluation.misfit import doubts, foreign_record
    from sae_pipeline.sae.checkpoint import read_sae, save_sae
    from sae_pipeline.sae.wiring import Wiring
    from sae_pipeline.training.build import rows_record

    config, root, where = node.config, build.identities.root, f"{node.where}.checkpoint"
    folder = build.identities.checkpoint_folder(node.location, where)
    try:
        url = node.location if node.location.startswith("hf://") else None
        sae = read_sae(folder, root, config, url, named_code=build.project.named_code())
    except PipelineError as error:
        raise type(error)(f"{where}: {error}") from error
    memmaps = {site: build.parent(f"memmaps/{site}") for site in config.sites}
    check_pairs(config, memmaps, node.where)
    for source in config.sources:
        given = Wiring.of(config, tuple(memmaps[site].details["width"] for site in config.paired(source)))
        if given != sae.wiring and (given.widths[1:] or sae.wiring.widths[1:]):
            keys = (
                "`crosscode`"
                if sae.wiring.is_crosscoder
                else "`data` and `target`"
                if sae.wiring.is_transcoder
                else "only `data`"
            )
            raise ConfigError(
                f"{where}: it is {sae.wiring}, and the sites are those of {given}. Set {keys}, as it was trained."
            )
        if given != sae.wiring:
            raise ConfigError(
                f"{where}: it takes rows of width {sae.width}, and {source} has {given.widths[0]}. "
                "Set `data` to the model and site that it was trained on."
            )
    draft, foreign = build.draft(node.key), foreign_record(sae)
    sae.metadata = {key: value for key, value in sae.metadata.items() if key == "code"} | {
        "foreign": foreign.record(),
        "checkpoint": node.location,
        **rows_record(config, memmaps),
    }
    sae.metadata |= named_site(sae.metadata, root, build.runtime.log)
    save_sae(sae, draft.folder)
    draft.manifest.parts["weights"] = draft.manifest.inputs["checkpoint"]
    draft.manifest.details["training"] = {"latents": sae.latents, "steps": 0, "rows": 0}
    with build.runtime.lease(1) as (device, *_):
        judge_draft(draft, sae.to(device), memmaps, config, [], draft.store.readable_versions(draft.key))
    draft.manifest.details["doubts"] = doubts(foreign, sae, draft.manifest.details["metrics"])
    draft.manifest.warnings += draft.manifest.details["doubts"]
