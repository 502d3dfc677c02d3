# roving train examples/experiments/pendulum.yaml
algorithm: pgpe
env: Pendulum-v1
steps: 3e6

hidden: [16]
env_args:
  g: 9.81
wrappers:
  - FrameStackObservation: {stack_size: 2}
