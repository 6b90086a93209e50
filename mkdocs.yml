site_name: implicit_norms
site_description: See, choose and predict the norm that an optimizer minimises, in JAX and Optax.
strict: true
use_directory_urls: false  # so that the built site also works from a folder

exclude_docs: "*.py\n__pycache__"

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.footer]

validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - pymdownx.superfences
  - toc: { permalink: true }

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            extensions: [docs/docstrings.py]
            heading_level: 3
            show_root_heading: true
            show_root_full_path: false
            show_source: false
            show_bases: false
            merge_init_into_class: true
            separate_signature: true
            filters: ["!^_"]
            docstring_options:
              warn_unknown_params: false
              warn_missing_types: false
              returns_multiple_items: false

hooks: [docs/config_keys.py]

nav:
  - Overview: index.md
  - Tutorials: [tutorial-norms.md, tutorial-sweep.md, tutorial-derivatives.md, tutorial-network.md, tutorial-table.md]
  - Guides: [norms.md, optax.md, sweeps.md, derivatives.md, networks.md, theory.md, your-data.md, configs.md]
  - Reference: [api.md, benchmarks.md, reproductions.md, architecture.md]
