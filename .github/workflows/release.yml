# A tag such as v0.2.0 drafts a release with the wheel and the archive. A run by hand only keeps them as an artifact.
name: Release

on:
  push:
    tags: ["v*"]
  workflow_dispatch:

permissions:
  contents: read

jobs:
  build:
    runs-on: ubuntu-24.04
    # Debian 12's C and C++ libraries are old enough for the tag below. The runner's are not.
    container: python:3.11-bookworm
    env:
      AUDITWHEEL_PLAT: manylinux_2_34_x86_64
    steps:
      - uses: actions/checkout@v6
      - run: git config --global --add safe.directory "*" # the checkout is not the container's user's
      - run: scripts/release
      - run: scripts/test tests/tools/check_release.py
        env:
          CMAKE_ARGS: -DGGML_SSD_CUDA=OFF # for the tests' own copy, which is not the one checked
      - uses: actions/upload-artifact@v7
        with:
          name: dist
          path: dist/

  draft:
    needs: build
    if: github.ref_type == 'tag'
    runs-on: ubuntu-24.04
    permissions:
      contents: write
    steps:
      - uses: actions/download-artifact@v8
        with:
          name: dist
      # No file matches if the tag is not the version in pyproject.toml.
      - run: gh release create "$GITHUB_REF_NAME" --draft --verify-tag --generate-notes ./*-"${GITHUB_REF_NAME#v}"-*
        env:
          GH_REPO: ${{ github.repository }}
          GH_TOKEN: ${{ github.token }}
