name: Set up
description: Installs micromamba and the matrix's Rust, and caches toolchains between runs.
runs:
  using: composite
  steps:
    - uses: mamba-org/setup-micromamba@v2
      with:
        init-shell: none
    - uses: actions/cache@v4
      with:
        path: ~/.cache/allfold/toolchains
        key: toolchains-${{ github.job }}-${{ strategy.job-index }}-${{ hashFiles('ci/matrix.toml') }}
        restore-keys: toolchains-${{ github.job }}-${{ strategy.job-index }}-
    - shell: bash
      run: |
        rust=$(docker/toolchain.py install rust)
        echo "$rust/bin" >>"$GITHUB_PATH"
