site_name: stepwell
site_description: A training library for PyTorch
site_dir: build/site
use_directory_urls: false
hooks: [docs/site/hooks.py]
exclude_docs: /site/*.py
extra_css: [site/style.css]

theme:
  name: material
  font: false  # nothing is fetched from elsewhere
  icon: {logo: material/stairs-down}
  features: [content.code.copy, navigation.footer, navigation.sections, navigation.tabs, search.highlight]
  palette:
    - {media: "(prefers-color-scheme: light)", scheme: default, primary: teal}
    - {media: "(prefers-color-scheme: dark)", scheme: slate, primary: teal}

plugins:
  - search:
      separator: '[\s.,:()\[\]"`/=-]+'  # so that "minimize" finds "session.minimize(loss)"

markdown_extensions:
  - pymdownx.arithmatex: {generic: true}
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true
      slugify: !!python/object/apply:pymdownx.slugs.slugify {kwds: {case: lower}}  # as forges do

validation: {omitted_files: warn, absolute_links: warn, unrecognized_links: warn, anchors: warn}

nav:
  - Start:
      - Overview: README.md
      - First steps:
          - start/from-torch.md
          - start/from-a-job-file.md
      - The main parts:
          - start/session.md
          - start/hooks.md
          - start/optimizers.md
          - start/schedules.md
  - Guides:
      - Tasks:
          - guides/gpt.md
          - guides/lora.md
          - guides/images.md
          - guides/recommender.md
          - guides/less-memory.md
          - guides/preemptible.md
          - guides/other-trainers.md
          - guides/continue-tensorflow.md
      - Topics:
          - guides/checkpoints.md
          - guides/object-stores.md
          - guides/adopting.md
          - guides/resuming-data.md
          - guides/summaries.md
          - guides/muon.md
          - guides/custom-rules.md
          - guides/gradients.md
          - guides/records.md
          - guides/features.md
          - guides/linear.md
          - guides/quantisation.md
      - More examples: start/examples.md
  - Several machines:
      - distributed/distributed.md
      - distributed/sharding.md
      - distributed/clusters.md
      - distributed/parameter-servers.md
  - TensorFlow:
      - tensorflow/from-tf-train.md
      - Files and graphs:
          - tensorflow/tensorflow-checkpoints.md
          - tensorflow/porting.md
          - tensorflow/graphs.md
          - tensorflow/graph-training.md
          - tensorflow/estimators.md
          - tensorflow/saved-models.md
          - tensorflow/graph-ops.md
          - tensorflow/graph-export.md
      - tf.train's names:
          - tensorflow/v1.md
          - tensorflow/tf-train-names.md
          - tensorflow/monitored-sessions.md
          - tensorflow/run-hooks.md
          - tensorflow/saver.md
          - tensorflow/queues.md
          - tensorflow/older-settings.md
  - Reference:
      - Python:
          - reference/reference.md
          - reference/api/sw.md
          - reference/api/sw.hooks.md
          - reference/api/sw.optim.md
          - reference/api/sw.optim.rules.md
          - reference/api/sw.schedules.md
          - reference/api/sw.checkpoint.md
          - reference/api/sw.data.md
          - reference/api/sw.distributed.md
          - reference/api/sw.summary.md
          - reference/api/sw.gradients.md
          - reference/api/sw.linear.md
          - reference/api/sw.graph.md
          - reference/api/sw.porting.md
          - reference/api/sw.errors.md
      - Without Python:
          - reference/command.md
          - reference/jobs.md
      - Details:
          - reference/session-details.md
          - reference/optimizer-details.md
          - reference/update-rules.md
          - reference/memory.md
          - reference/devices.md
          - reference/performance.md
          - reference/limits.md
  - Internals: internals/internals.md
