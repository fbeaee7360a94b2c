load_from:
  - python_module:
      module_name: sae_pipeline
      location_name: sae_pipeline
