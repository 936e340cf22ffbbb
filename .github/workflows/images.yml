# Pushes every image to the registry in the repository's variable IMAGE_REGISTRY (HOST/OWNER), as the
# user in the secrets REGISTRY_USER and REGISTRY_TOKEN. All rows get the release's one tarball.
name: Images

on:
  workflow_call:
    secrets:
      REGISTRY_USER:
        required: false
      REGISTRY_TOKEN:
        required: false

permissions:
  contents: read

jobs:
  push:
    if: vars.IMAGE_REGISTRY != ''
    runs-on: ubuntu-latest
    strategy:
      matrix:
        # matrix:begin rows
        row: [cpu, cuda8.0, cuda9.2, cuda10.2, cuda11.8, cuda12.9, cuda13.0]
        # matrix:end
    env:
      ROW: ${{ matrix.row }}
      REGISTRY: ${{ vars.IMAGE_REGISTRY }}
    steps:
      - uses: actions/checkout@v4
      - uses: ./.github/actions/setup
      - uses: actions/download-artifact@v4
        with:
          name: release
          path: target/distrib
      - run: docker login "${REGISTRY%%/*}" --username "$NAME" --password-stdin <<<"$TOKEN"
        env:
          NAME: ${{ secrets.REGISTRY_USER }}
          TOKEN: ${{ secrets.REGISTRY_TOKEN }}
      - run: >-
          cargo xtask image ci dev manylinux --row "$ROW" --push "$REGISTRY"
          --tarball target/distrib/*-x86_64-*.tar.gz
