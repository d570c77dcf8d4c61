site_name: rlpipe
strict: true
use_directory_urls: false
hooks: [docs/site.py]
exclude_docs: |
  *.py
  __pycache__/
validation: {omitted_files: warn, absolute_links: warn, unrecognized_links: warn, anchors: warn}
not_in_nav: /source/
theme:
  name: readthedocs
  highlightjs: false  # which a reader's browser would fetch from elsewhere
markdown_extensions: [tables, {pymdownx.highlight: {noclasses: true}}, pymdownx.superfences, {toc: {permalink: true}}]
extra_css: [site.css]
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options: {show_root_heading: true, show_source: false, show_if_no_docstring: true, merge_init_into_class: true}
nav:
  - Home: index.md
  - Tutorial: tutorial.md
  - Concepts: concepts.md
  - How to:
      - Train on your own env: own-env.md
      - Write an env in torch: torch-envs.md
      - Find out why a run does not learn: diagnosis.md
      - Write a model or an algorithm: extending.md
      - Write a training loop: recipes.md
      - Checkpoint and resume: runs.md
      - Evaluate, film and export: tools.md
      - Share and open runs: sharing.md
      - Sweep, tune and compare: experiments.md
      - Learn from a dataset: offline.md
      - Train several agents: multi-agent.md
      - Train by self-play: games.md
      - Collect in many processes: distributed.md
      - Use DDP, Slurm or Kubernetes: ddp.md
      - Use a GPU: gpu.md
  - Switching:
      - From DI-engine: from-di-engine.md
      - From Stable-Baselines3: from-stable-baselines3.md
  - Reference:
      - algorithms.md
      - memory.md
      - experts.md
      - middleware.md
      - envs.md
      - data.md
      - configuration.md
      - keys.md
      - formats.md
      - API: api.md
  - Results:
      - performance.md
      - scores.md
  - Changelog: changelog.md
  - Contributing: contributing.md
