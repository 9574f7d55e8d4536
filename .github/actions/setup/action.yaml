name: Set up
description: Installs Go and micromamba, and restores what earlier runs have built.

inputs:
  cache:
    description: Jobs that give the same name share a cache.
    required: true
  arm64:
    description: Whether to install a C compiler and an emulator for arm64.
    default: "false"

runs:
  using: composite
  steps:
    - uses: actions/setup-go@v5
      with:
        # go.mod names the oldest release that builds it, which lacks later fixes.
        go-version: "1.26"
        check-latest: true
        cache: false
    - uses: mamba-org/setup-micromamba@v2
      with:
        init-shell: none
    - if: inputs.arm64 == 'true'
      shell: bash
      run: |
        sudo apt-get update
        sudo apt-get install --yes --no-install-recommends gcc-aarch64-linux-gnu libc6-dev-arm64-cross qemu-user
    - uses: actions/cache@v4
      with:
        key: ${{ inputs.cache }}-${{ hashFiles('**/go.sum', 'hack/tools.mk') }}
        restore-keys: ${{ inputs.cache }}-
        path: |
          ~/go/pkg/mod
          ~/.cache/go-build
          .tools
