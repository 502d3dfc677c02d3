site_name: Roving
site_description: Write it for your laptop, run it on any cluster.
# The pages then open from the disk too. Only the search needs a server.
use_directory_urls: false
theme:
  name: material
  # The site asks nothing of other hosts.
  font: false
  features: [content.code.copy, navigation.footer, navigation.sections, search.highlight]
  palette:
    - media: "(prefers-color-scheme: light)"
      scheme: default
    - media: "(prefers-color-scheme: dark)"
      scheme: slate
markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true
      toc_depth: 3
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn
nav:
  - index.md
  - installing.md
  - Tutorials:
      - tutorials/first-pool.md
      - tutorials/first-agent.md
      - tutorials/first-study.md
  - Pools:
      - how-to/move-a-script.md
      - how-to/scale-a-pool.md
      - how-to/notebooks.md
      - how-to/from-fiber.md
  - Runs:
      - how-to/runs.md
      - how-to/configure.md
      - how-to/packages.md
      - how-to/find-files.md
      - how-to/pending-job.md
      - how-to/checkpoints.md
      - how-to/chains.md
      - how-to/sweeps.md
      - how-to/search.md
      - how-to/hydra.md
      - how-to/roles.md
      - how-to/kubeflow.md
      - how-to/dashboard.md
  - Backends:
      - backends/local.md
      - backends/docker.md
      - backends/kubernetes.md
      - backends/aks.md
      - backends/slurm.md
      - backends/ssh.md
      - backends/ray.md
      - how-to/add-a-backend.md
  - Reinforcement learning:
      - how-to/train.md
      - how-to/evolve.md
      - how-to/environments.md
      - how-to/see-results.md
      - how-to/change-a-training.md
      - how-to/experiment-files.md
      - how-to/pytorch.md
      - how-to/own-learner.md
      - how-to/vector-env.md
      - how-to/several-agents.md
      - how-to/self-play.md
      - how-to/serve.md
      - how-to/from-sb3.md
      - how-to/from-rllib.md
      - how-to/add-an-algorithm.md
  - How it works:
      - concepts/differences.md
      - concepts/worker-state.md
      - concepts/shipping.md
      - concepts/faults.md
      - concepts/security.md
      - concepts/learners.md
  - Reference:
      - reference/commands.md
      - reference/settings.md
      - reference/algorithms.md
      - reference/api.md
      - reference/rl-api.md
      - reference/backend-api.md
      - reference/run-folder.md
      - results.md
      - tested.md
