# Most of .ci/run. It leaves out the labs, which need root on Debian 12 with cgroup v1, and
# test-extras, test-libraries and test-conformance.
name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  make:
    name: ${{ matrix.targets }} on ${{ matrix.python }}
    runs-on: ubuntu-latest
    timeout-minutes: 40
    strategy:
      fail-fast: false
      matrix:
        include:
          - { python: "3.11", targets: lint docs test }
          - { python: "3.11", targets: test-slow test-supervised test-macos }
          - { python: "3.11", targets: test-manual }
          - { python: "3.11", targets: test-simulators }
          - { python: "3.12", targets: test-core }
          - { python: "3.13", targets: test-core }
          - { python: "3.14", targets: test-core test-install }
    steps:
      - uses: actions/checkout@v6
      - uses: actions/setup-python@v6
        with:
          python-version: ${{ matrix.python }}
      # The manual films a policy.
      - if: matrix.targets == 'test-manual'
        run: sudo apt-get update && sudo apt-get install --yes libosmesa6
      - run: make --keep-going ${{ matrix.targets }}
