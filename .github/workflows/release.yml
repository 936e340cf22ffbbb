name: Release

on:
  push:
    tags: ["v*"]

permissions:
  contents: read

jobs:
  test:
    uses: ./.github/workflows/test.yml

  build:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v4
      - uses: ./.github/actions/setup
      - run: cargo xtask image manylinux --row cpu
      - run: >-
          docker run --rm --volume "$PWD:/source" --workdir /source --env CARGO_TARGET_DIR=/tmp/build
          allfold-manylinux:cpu cargo xtask release --tag "$GITHUB_REF_NAME"
      - run: sudo --preserve-env env "PATH=$PATH" "HOME=$HOME" ALL=1 tests/release/run.sh
      - uses: actions/upload-artifact@v4
        with:
          name: release
          path: target/distrib
          if-no-files-found: error

  images:
    needs: [test, build]
    uses: ./.github/workflows/images.yml
    secrets: inherit

  publish:
    needs: [test, build]
    runs-on: ubuntu-latest
    permissions:
      contents: write
    steps:
      - uses: actions/download-artifact@v4
        with:
          name: release
          path: distrib
      - run: gh release create "$GITHUB_REF_NAME" --verify-tag --generate-notes distrib/*
        env:
          GH_REPO: ${{ github.repository }}
          GH_TOKEN: ${{ github.token }}
