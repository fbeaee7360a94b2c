"""The step that brings in an SAE which was trained elsewhere."""

from sae_pipeline.activations.details import MemmapDetails
from sae_pipeline.dictionary.details import SaeDoubts, Trained, TrainingSummary
from sae_pipeline.engine.hub.urls import SAELENS
from sae_pipeline.engine.pipeline.stage import Build
from sae_pipeline.engine.store.details import Measured
from sae_pipeline.errors import ConfigError, PipelineError
from sae_pipeline.stages.saes.asset import SaeAsset
from sae_pipeline.stages.saes.training_step import check_pairs, judge_draft, named_site

_KEYS = {
    "SAE": "only `data`",
    "transcoder": "`data` and `target`",
    "crosscoder": "`crosscode`",
    "cross-layer transcoder": "`cross_layer: true` and all its `layers`",
}


def checkpoint_step(build: Build, node: SaeAsset) -> None:
    from sae_pipeline.analysis.evaluation.misfit import doubts, foreign_record
    from sae_pipeline.dictionary.formats.checkpoint import read_listed_sae, read_sae, save_sae
    from sae_pipeline.dictionary.placement import hosted, is_too_large
    from sae_pipeline.dictionary.training.build import rows_record
    from sae_pipeline.dictionary.wiring import Wiring
    from sae_pipeline.engine.hardware import room_on

    config = node.config
    root = build.identities.root
    where = f"{node.where}.checkpoint"
    location = str(config.checkpoint)
    folder = None if location.startswith(SAELENS) else build.identities.checkpoint_folder(location, where)
    try:
        if folder:
            url = location if location.startswith("hf://") else None
            sae = read_sae(folder, root, config, url, named_code=build.project.named_code())
        else:
            sae = read_listed_sae(location, root, config)
    except PipelineError as error:
        raise type(error)(f"{where}: {error}") from error
    memmaps = {site: build.parent(f"memmaps/{site}") for site in config.sites}
    check_pairs(config, memmaps, node.where)
    for source in config.sources:
        given = Wiring.of(config, tuple(MemmapDetails.of(memmaps[site]).width for site in config.paired(source)))
        if given != sae.wiring and (given.is_paired or sae.wiring.is_paired):
            keys = _KEYS[sae.wiring.kind]
            raise ConfigError(
                f"{where}: it is {sae.wiring}, and the sites are those of {given}. Set {keys}, as it was trained."
            )
        if given != sae.wiring:
            raise ConfigError(
                f"{where}: it takes rows of width {sae.width}, and {source} has {given.widths[0]}. "
                "Set `data` to the model and site that it was trained on."
            )
    draft = build.draft(node.key)
    foreign = foreign_record(sae)
    sae.metadata = {key: value for key, value in sae.metadata.items() if key == "code"} | {
        "foreign": foreign.record(),
        "checkpoint": location,
        **rows_record(config, memmaps),
    }
    sae.metadata |= named_site(sae.metadata, root, build.runtime.log)
    save_sae(sae, draft.folder)
    draft.manifest.parts["weights"] = draft.manifest.inputs["checkpoint"]
    Trained(training=TrainingSummary(latents=sae.latents, steps=0, rows=0)).add_to(draft.manifest)
    with build.runtime.lease(1) as (device, *_):
        is_large = is_too_large(draft.folder, room_on(device, 1, build.project.device_memory))
        sae = hosted(sae, device) if is_large else sae.to(device)
        judge_draft(draft, sae, memmaps, config, [], draft.store.readable_versions(draft.key))
    found = doubts(foreign, sae, Measured.of(draft.manifest).metrics)
    SaeDoubts(doubts=found).add_to(draft.manifest)
    draft.manifest.warnings += found
