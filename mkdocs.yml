site_name: nnops
site_dir: out/site
strict: true

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.sections, navigation.footer, toc.follow]
  palette:
    - media: "(prefers-color-scheme: light)"
      scheme: default
      primary: teal
    - media: "(prefers-color-scheme: dark)"
      scheme: slate
      primary: teal

extra_css: [wide.css]

# The site is also read from a folder, with no server.
use_directory_urls: false

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - tables
  - toc: { permalink: true, toc_depth: 3 }
  - pymdownx.highlight
  - pymdownx.superfences

hooks:
  - tools/docs_hook.py

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            docstring_section_style: list
            filters: public
            heading_level: 3
            group_by_category: false
            line_length: 88
            members_order: __all__
            merge_init_into_class: true
            separate_signature: true
            show_root_toc_entry: false
            show_source: false

nav:
  - Home: index.md
  - Guide:
      - install.md
      - guide/first-model.md
      - guide/forecasting.md
      - guide/padded-text.md
      - guide/your-own-ops.md
      - guide/streaming.md
      - guide/importing.md
      - guide/reproducible-training.md
      - guide/deploying.md
      - guide/from-keras-and-pytorch.md
      - guide/examples.md
  - Reference:
      - reference/ops.md
      - reference/masks-and-streams.md
      - reference/saving.md
      - reference/backend.md
      - reference/losses-and-metrics.md
      - reference/optimizers.md
      - reference/parameters.md
      - reference/training.md
      - reference/workers.md
      - reference/interop.md
      - reference/importable-models.md
      - reference/cli.md
      - reference/settings.md
      - reference/engines.md
      - benchmarks.md
  - Specifications:
      - format.md
      - arithmetic.md
      - architecture.md
