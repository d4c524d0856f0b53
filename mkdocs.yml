site_name: Peerlane
site_description: Move arrays between GPUs, processes and hosts
site_dir: build/manual

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.sections]

nav:
  - index.md
  - tutorial.md
  - migrating.md
  - comparison.md
  - Recipes:
      - recipes/fsdp2-to-vllm.md
      - recipes/lora.md
      - recipes/restarts.md
      - recipes/several-hosts.md
      - recipes/video-pipeline.md
      - recipes/dataloader.md
      - recipes/kv-offload.md
      - recipes/slow-peer-to-peer.md
  - Guides:
      - Versions: versions.md
      - vLLM: vllm.md
      - queues.md
      - pytorch.md
      - transfers.md
      - buffers.md
      - gpus.md
      - Clusters: cluster.md
      - ray.md
      - coherence.md
      - routing.md
      - observing.md
      - troubleshooting.md
  - Reference:
      - reference.md
      - guarantees.md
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
