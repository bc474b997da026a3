site_name: gfjax
site_dir: build/site
use_directory_urls: false   # so that the site also opens from a folder
theme: {name: readthedocs, highlightjs: false}
extra_css: [site.css]
hooks: [docs/site.py]
exclude_docs: "*.py"
validation: {anchors: warn, omitted_files: warn, unrecognized_links: warn}
nav:
  - gfjax: index.md
  - tour.md
  - Guides:
      - ptq.md
      - exporting.md
      - qat.md
      - mixed-precision.md
      - learning.md
      - datapath.md
  - How to:
      - simulate.md
      - tables.md
      - tasks.md
      - corpora.md
      - tracking.md
      - layers.md
      - new-format.md
      - search.md
      - cluster.md
      - testing.md
  - Reference:
      - formats.md
      - scaling.md
      - policies.md
      - pretrained.md
      - configs.md
      - commands.md
      - results.md
      - api.md
      - devices.md
      - limits.md
      - glossary.md
      - references.md
  - Studies:
      - experiments/golden_split/README.md
      - experiments/golden_schedule/README.md
      - experiments/learned_split/README.md
      - experiments/four_bits/README.md
      - experiments/sixteen_bits/README.md
      - experiments/tensor_cores/README.md
      - experiments/vision/README.md
      - experiments/published/README.md
  - About:
      - measurements.md
      - speed.md
      - peers.md
      - architecture.md
