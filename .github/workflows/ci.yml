name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: ${{ github.event_name == 'pull_request' }}

jobs:
  ci:
    runs-on: ubuntu-latest
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
          cache: pip
          cache-dependency-path: |
            pyproject.toml
            constraints.txt
      # PyPI's torch for Linux brings gigabytes of CUDA libraries. make keeps the one that it finds in .venv,
      # and installs torch's own dependencies with all the rest.
      - name: Install torch for the CPU
        run: |
          python -m venv .venv
          .venv/bin/python -m pip install --no-deps --constraint constraints.txt \
            --index-url https://download.pytorch.org/whl/cpu torch
      - uses: mamba-org/setup-micromamba@v2  # .ci/run installs an S3 server with it
      - run: .ci/run

  # The two ends of what pyproject.toml allows, with whatever versions of the other packages pip picks for them.
  quick:
    strategy:
      fail-fast: false
      matrix:
        include:
          - {python: "3.11", torch: "torch==2.10.*"}
          - {python: "3.x", torch: "torch"}
    runs-on: ubuntu-latest
    timeout-minutes: 20
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
          check-latest: true
      - run: python -m pip install --no-deps --index-url https://download.pytorch.org/whl/cpu '${{ matrix.torch }}'
      - run: python -m pip install --editable '.[dev]'
      - run: python -m pytest --quick --numprocesses 2 -rfE
