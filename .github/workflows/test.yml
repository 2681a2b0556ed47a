name: test

on:
  push:
    branches: [main]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  everything:
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v6
        with:
          fetch-depth: 0 # The tests build a wheel with the last release.
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - name: Make room for PyTorch and the simulators
        run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet
      - run: make test
        env:
          PIP_EXTRA_INDEX_URL: https://download.pytorch.org/whl/cpu

  # The vendors' simulators run on x86-64 Linux alone, so these machines test the CPU backend and its wheels.
  cpu:
    runs-on: ${{ matrix.os }}
    timeout-minutes: 60
    strategy:
      fail-fast: false
      matrix:
        include:
          - { os: ubuntu-24.04-arm, python: "3.10" }
          - { os: macos-15, python: "3.13" }
          - { os: macos-15-intel, python: "3.12" }
    steps:
      - uses: actions/checkout@v6
      - uses: actions/setup-python@v6
        with:
          python-version: ${{ matrix.python }}
      - run: make demo PYTHON=python
      - run: python -m pip install . pytest pytest-xdist
      - name: The conformance suite
        run: python -m pytest -n auto --pyargs tilewheel.testing.test_conformance --backend cpu
      - name: Every block size and dot instruction, between guard pages
        run: python -m pytest -n auto -m "not full" plugins/cpu/tests/test_cpu_cases.py plugins/cpu/tests/test_cpu_fast_paths.py
