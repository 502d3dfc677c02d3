# The parts of .ci/run that need no lab. The labs need root on Debian 12, with cgroup v1.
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
          - { python: "3.12", targets: test-core }
          - { python: "3.13", targets: test-core }
          - { python: "3.14", targets: test-core test-install }
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      - run: make --keep-going ${{ matrix.targets }}
