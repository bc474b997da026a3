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
      - qat.md
      - mixed-precision.md
      - datapath.md
      - simulate.md
      - pytorch.md
      - data.md
      - search.md
  - Reference:
      - formats.md
      - scaling.md
      - policies.md
      - accumulators.md
      - hardware.md
      - pretrained.md
      - configs.md
      - results.md
      - commands.md
      - api.md
      - devices.md
      - limits.md
      - glossary.md
  - Studies:
      - experiments/silicon/README.md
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
      - architecture.md
      - CHANGELOG.md
