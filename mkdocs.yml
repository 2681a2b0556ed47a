site_name: tilewheel
site_dir: build/site
use_directory_urls: false
theme:
  variant: modern
  font: false
  features: [navigation.sections, content.code.copy]
markdown_extensions: [admonition, pymdownx.highlight, pymdownx.superfences]
extra_css: [site.css]
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [core]
          options:
            heading_level: 3
            members_order: alphabetical
            show_bases: false
            show_root_toc_entry: false
            show_signature_annotations: true
            show_source: false
            filters: ["!^_"]
nav:
  - index.md
  - Learning: [tutorial.md, coming-from.md, debugging.md]
  - Using: [language.md, reference.md, calling.md, gradients.md, pytorch.md, jax.md, packaging.md, tools.md]
  - Targets: [features.md, cpu.md, cuda.md, msl.md, tensix.md, dm.md, benchmarks.md]
  - Inside: [architecture.md, backends.md, simt.md, reliability.md]
