# The sae-pipeline demo. Drop a file into data/docs or data/photos/train and run it again: only that file is computed.
store: artifacts

datasets:
  docs:
    kind: text
    path: data/docs
    tokenizer: distilbert/distilgpt2
    context: 128
    val_fraction: 0.1
  photos:
    kind: images
    path: data/photos/train
    val_path: data/photos/val # other photos, so that no tile of a training photo is held out
    resolutions: [224]

activations:
  gpt2:
    dataset: docs
    model: distilbert/distilgpt2
    sites: {resid: transformer.h.1}
  dino:
    dataset: photos
    model: facebook/dinov2-small
    sites: {middle: encoder.layer.5}

saes:
  docs_topk:
    data: gpt2/resid
    architecture: topk
    latents: 2048
    k: 16
    epochs: 2
    eval_items: 16
    report_rows: 40000
  photos_topk:
    data: dino/middle
    architecture: topk
    latents: 1024
    k: 16
    epochs: 4
    eval_items: 8
