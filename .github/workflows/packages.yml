# Builds and tests all six packages, and indexes them as one conda channel and, repacked, as one index of wheels.
name: packages

on:
  push:
    branches: [main]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

defaults:
  run:
    shell: bash -el {0}

jobs:
  build:
    strategy:
      fail-fast: false
      matrix:
        runner: [ubuntu-24.04, windows-2022]
        variant: [cpu, cuda129, cuda130]
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 120
    env:
      APEX_VARIANTS: ${{ matrix.variant }}
      # The runners have no GPU. Declaring a driver lets a CUDA package install, and its CPU tests run.
      CONDA_OVERRIDE_CUDA: "13.0"
    steps:
      - uses: actions/checkout@v4
      - name: Make room for the CUDA packages
        if: runner.os == 'Linux' && matrix.variant != 'cpu'
        run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet /opt/ghc
      - uses: mamba-org/setup-micromamba@v2
        with:
          environment-name: tools
          create-args: conda-build=26.3 python=3.12
          condarc: "channels: [conda-forge]"
      - name: Build and test
        run: python -m conda build recipe --croot "$RUNNER_TEMP/build" --output-folder "$RUNNER_TEMP/channel"
      - uses: actions/upload-artifact@v4
        with:
          name: packages-${{ matrix.runner }}-${{ matrix.variant }}
          path: ${{ runner.temp }}/channel/*/*.conda
          if-no-files-found: error

  index:
    needs: build
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v4
      - uses: actions/download-artifact@v4
        with:
          pattern: packages-*
          path: packages
      - uses: mamba-org/setup-micromamba@v2
        with:
          environment-name: tools
          create-args: conda-index conda-package-streaming
          condarc: "channels: [conda-forge]"
      - name: Index
        run: |
          mkdir channel
          cp -r packages/*/linux-64 packages/*/win-64 packages/packages-ubuntu-24.04-cpu/noarch channel
          test "$(find channel -name 'apex-[0-9]*.conda' | wc -l)" -eq 6
          python -m conda_index channel
          python recipe/wheels.py channel wheels
      - uses: actions/upload-artifact@v4
        with:
          name: channel
          path: channel
      - uses: actions/upload-artifact@v4
        with:
          name: wheels
          path: wheels
