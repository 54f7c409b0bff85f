name: CI

on:
  push:
    branches: [main]
  pull_request:
  schedule: # A new release of JAX or Flax can break a fresh install with no change here.
    - cron: "17 5 * * 1"

permissions:
  contents: read

jobs:
  ci:
    strategy:
      fail-fast: false
      matrix:
        include:
          - { leg: newest, python: "3.x" }
          - { leg: py311, python: "3.11" }
          - { leg: oldest, python: "3.11" }
          - { leg: pinned, python: "3.13" }
          - { leg: tpu, python: "3.13" }
          - { leg: h100, python: "3.13" }
    runs-on: ubuntu-latest
    timeout-minutes: 40
    env:
      OLD_PYTHON: python
      NEW_PYTHON: python
    steps:
      - uses: actions/checkout@v6
      - uses: actions/setup-python@v6
        with:
          python-version: ${{ matrix.python }}
      # The TPU compiler runs in a network namespace of its own, which Ubuntu keeps from users.
      - if: matrix.leg == 'tpu'
        run: sudo sysctl -w kernel.apparmor_restrict_unprivileged_userns=0
      - run: bash .ci/run ${{ matrix.leg }}
