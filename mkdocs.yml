site_name: canter
site_description: Reinforcement learning with the Stable-Baselines3 API, replayed as machine code
use_directory_urls: false # so that the site also opens from its files
strict: true
exclude_docs: "*.py\n__pycache__/"

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.footer, navigation.tabs, navigation.sections, search.highlight]
  icon: { logo: material/horse-variant-fast }

extra_css: [wide.css]

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: { permalink: true, toc_depth: 3 }

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            allow_inspection: false # the source is read, and never imported
            docstring_style: sphinx
            docstring_options: { warnings: false } # Griffe objects to a `:param` that a constructor takes by `**`
            extensions: [docs/api/exports.py]
            filters: ["!^_", "^_on_"]
            members_order: source
            merge_init_into_class: true
            line_length: 90
            separate_signature: true
            show_if_no_docstring: true
            show_root_heading: true
            show_labels: false
            show_source: false
            docstring_section_style: list

nav:
  - Start:
      - index.md
      - migration.md
      - command-line.md
  - How-to guides:
      - Algorithms:
          - algorithms.md
          - masks-and-memory.md
          - trpo-ars.md
          - off-policy.md
          - buffers.md
          - policies.md
      - Environments:
          - environments.md
          - tensor-environments.md
          - atari.md
      - Running:
          - callbacks.md
          - logging.md
          - files.md
          - sb3-files.md
          - resume.md
          - failures.md
          - export.md
          - gpu.md
          - distributed.md
      - Experiments:
          - configs.md
          - many-runs.md
          - tuning.md
          - compare.md
          - variants.md
          - Variants' environments: variant-environments.md
          - ablation.md
      - Tianshou's building blocks:
          - batch.md
          - collector.md
          - trainers.md
          - Experiment builders: experiments.md
      - Imitation and curiosity:
          - demonstrations.md
          - imitation.md
          - reward-signals.md
      - Games:
          - academy.md
          - learn.md
          - learn-config.md
          - curricula.md
          - self-play.md
          - poca.md
          - unity.md
  - How replay works:
      - replay.md
      - performance.md
  - own-algorithm.md
  - formats.md
  - API reference:
      - api/algorithms.md
      - api/networks.md
      - api/environments.md
      - api/training.md
      - api/data.md
      - api/experiments.md
      - api/academy.md
      - api/replay.md
