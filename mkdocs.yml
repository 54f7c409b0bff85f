site_name: jaxce
strict: true
exclude_docs: |
  *.py
  __pycache__
theme:
  name: readthedocs
  highlightjs: false
validation:
  omitted_files: warn
  anchors: warn
nav:
  - Overview: index.md
  - The losses: losses.md
  - Ops on lazy logits: lazy.md
  - Meshes and modes: meshes.md
  - Flax heads: heads.md
  - Recipes: recipes.md
  - Migration: migration.md
  - Rules and planning: planning.md
  - Graphs: graphs.md
  - Learned messages: graph-networks.md
  - Moving graph code: graph-migration.md
  - Many hosts: multi-host.md
  - The demo: demo.md
  - Performance: performance.md
  - Graph performance: graph-performance.md
  - Compiled for TPU and GPU: compiled.md
  - API reference: api.md
  - Architecture: architecture.md
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            show_root_heading: true
            show_source: false
            separate_signature: true
            heading_level: 2
            extensions:
              - docs/griffe_extension.py
