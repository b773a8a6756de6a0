site_name: relit
site_description: PyTorch Lightning training for shared clusters
site_dir: build/site
strict: true
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn
theme:
  name: readthedocs
  highlightjs: false
markdown_extensions:
  - pymdownx.superfences
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            docstring_style: google
            docstring_section_style: list
            filters: ["!^_"]
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_root_full_path: false
            show_root_heading: true
            show_source: false
nav:
  - Home: index.md
  - Tutorial: tutorial.md
  - Tasks:
      - classification.md
      - qa.md
      - seq2seq.md
      - causal-lm.md
      - chat.md
      - pixels.md
      - own-task.md
  - Running:
      - runs.md
      - experiments.md
      - notebooks.md
      - slurm.md
      - checkpoints.md
      - gpu.md
      - large-models.md
      - lora.md
      - callbacks.md
      - from-hf-trainer.md
  - Data:
      - data.md
      - streaming.md
      - rendering.md
  - API reference:
      - api/relit.md
      - api/modules.md
      - api/datamodules.md
      - api/callbacks.md
      - api/strategies.md
      - api/metrics.md
      - api/pixels.md
  - About:
      - benchmarks.md
      - architecture.md
