name: CI

on:
  push:
    branches: [main]
  pull_request:
  schedule:
    - cron: "0 4 * * 1"   # so that a new JAX is noticed

permissions:
  contents: read

env:
  UV_TORCH_BACKEND: cpu

jobs:
  make:
    name: make ${{ matrix.target }} (Python ${{ matrix.python }})
    runs-on: ubuntu-latest
    timeout-minutes: 60
    strategy:
      fail-fast: false
      matrix:
        include:
          - {target: test, python: "3.11"}
          - {target: slow, python: "3.11"}
          - {target: newest, python: "3.x"}
          - {target: installs, python: "3.11"}
          - {target: exhaustive, python: "3.11"}
          - {target: hardware, python: "3.11"}
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
          check-latest: true
      - run: make ${{ matrix.target }}
