name: Test

on:
  pull_request:
  push:
    branches: [main]
  workflow_call:

permissions:
  contents: read

jobs:
  suite:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v4
      - uses: ./.github/actions/setup
      # As root, because the tests make network namespaces and enter other roots.
      - run: sudo --preserve-env env "PATH=$PATH" "HOME=$HOME" ci/test
      - uses: actions/upload-artifact@v4
        with:
          name: tested
          path: target/distrib
          if-no-files-found: error

  row:
    needs: suite
    runs-on: ubuntu-latest
    strategy:
      fail-fast: false
      matrix:
        # matrix:begin rows
        row: [cpu, cuda8.0, cuda9.2, cuda10.2, cuda11.8, cuda12.9, cuda13.0]
        # matrix:end
    env:
      ROW: ${{ matrix.row }}
    steps:
      - uses: actions/checkout@v4
      - uses: ./.github/actions/setup
      - uses: actions/download-artifact@v4
        with:
          name: tested
          path: target/distrib
      - run: cargo xtask kernels --row "$ROW"
      - run: cargo xtask image --row "$ROW" --tarball target/distrib/*-x86_64-*.tar.gz
