site_name: unistep
site_description: One optimizer and one training step for torch, TensorFlow/Keras, Paddle, MindSpore, JAX and NumPy

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.footer, navigation.tabs, navigation.top, search.highlight]
  palette:
    - media: "(prefers-color-scheme: light)"
      scheme: default
      toggle: { icon: material/weather-night, name: Dark mode }
    - media: "(prefers-color-scheme: dark)"
      scheme: slate
      toggle: { icon: material/weather-sunny, name: Light mode }

nav:
  - Home: index.md
  - Guide:
      - guide/getting-started.md
      - guide/training-step.md
      - guide/optimizers.md
      - guide/accumulation.md
      - guide/performance.md
      - guide/model.md
      - guide/checkpoints.md
      - guide/distributed.md
      - guide/layer-parallel.md
      - guide/jax.md
      - guide/porting.md
      - guide/inverse.md
      - guide/custom.md
  - Reference:
      - Training:
          - reference/step.md
          - reference/optimizers.md
          - reference/weights.md
          - reference/compilation.md
          - reference/model.md
          - reference/checkpoints.md
          - reference/minimize.md
      - Platforms:
          - reference/backends.md
          - reference/engines.md
          - reference/gpu.md
          - reference/distributed.md
          - reference/layer-parallel.md
      - Porting:
          - reference/migration.md
          - reference/from-native.md
          - reference/conversion.md
          - reference/compare.md
          - reference/bridge.md
      - reference/cli.md
      - reference/formats.md
  - API:
      - api/unistep.md
      - api/optimizers.md
      - api/schedules.md
      - api/clipping.md
      - api/transforms.md
      - api/maths.md
      - api/metrics.md
      - api/callbacks.md
      - api/parallel.md
      - api/inverse.md
      - api/porting.md
      - api/jax.md
      - api/backends.md
      - api/testing.md
  - Benchmarks: benchmarks.md
  - Development:
      - architecture.md
      - writing-a-backend.md
  - Changelog: changelog.md

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true
      # GitHub's anchors, so that one link works there and on the site.
      slugify: !!python/object/apply:pymdownx.slugs.slugify { kwds: { case: lower } }

hooks: [scripts/mkdocs_hooks.py]
watch: [README.md, CHANGELOG.md, unistep]

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            docstring_options: { warn_missing_types: false }
            docstring_section_style: list
            extensions: [dataclasses, scripts/griffe_extension.py]
            filters: public
            group_by_category: false
            line_length: 88
            members_order: [__all__, source]
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_if_no_docstring: true
            show_attribute_values: false
            show_root_toc_entry: false
            show_source: false
            show_symbol_type_heading: true
