# An sae-pipeline project. Paths are relative to this file. docs/project-file.md lists every key.
store: artifacts # everything that is built goes here

datasets:
  text:
    kind: text
    path: data/text # a folder, a glob or a URL: plain text, JSON, CSV, Parquet or Arrow
    context: 128 # tokens per window
    val_fraction: 0.05 # the share held out
  # images:
  #   kind: images
  #   path: data/images # a subfolder's name is its images' label
  #   resolutions: [224]

activations:
  lm:
    dataset: text
    model: distilbert/distilgpt2 # a hub name or a folder
    max_rows: 1000000 # remove this to harvest every token
    # cache: false # run the model during training, and store next to nothing
    sites: # `sae-pipeline sites MODEL` lists the modules
      resid: transformer.h.2 # `transformer.h.*` beside `layers: 0-5` gives an SAE for each layer
  # vision:
  #   dataset: images
  #   model: facebook/dinov2-small
  #   sites: {late: encoder.layer.9}

saes:
  text_topk:
    data: lm/resid # the only required key
    architecture: topk # the default; or batchtopk, matryoshka, jumprelu, ...
    k: 32 # active latents per row
    on_new_data: continue # features keep their numbers when the data changes; or retrain
    # latents: 6144
    # labels: {url: "http://localhost:11434/v1", model: llama3.2} # a chat model names the features
    # sweep: {k: [16, 32, 64], seed: [0, 1]}
  # images_topk:
  #   data: vision/late
  #   on_new_data: continue

schedule:
  cron: "0 * * * *" # under `dagster dev`, look for changes every hour
  timezone: UTC
  sensor: false # true also looks every minute
