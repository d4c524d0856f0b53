site_name: Peerlane
site_description: Move arrays between GPUs, the host and processes
site_dir: build/manual

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.sections]

nav:
  - index.md
  - migrating.md
  - Topics:
      - buffers.md
      - transfers.md
      - gpus.md
      - routing.md
      - queues.md
      - coherence.md
      - Versions: versions.md
      - Clusters: cluster.md
      - ray.md
      - pytorch.md
      - vLLM: vllm.md
      - observing.md
      - troubleshooting.md
  - Look-up:
      - guarantees.md
      - reference.md
      - benchmarks.md
      - architecture.md

validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - pymdownx.superfences
  - toc: {permalink: true, toc_depth: 3}

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            filters: ["!^_"]
            heading_level: 3
            inherited_members: true
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_bases: true
            show_if_no_docstring: true
            show_signature_annotations: true
            show_source: false
