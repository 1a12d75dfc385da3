# Every change is tested and its image built. A tag such as v0.1.0 also makes a GitHub release, and
# pushes the image if the variable IMAGE_REPOSITORY (HOST/PATH) and the secrets REGISTRY_USER and
# REGISTRY_PASSWORD are set.
name: CI

on:
  pull_request:
  push:
    branches: [main]
    tags: ["v*"]

permissions:
  contents: read

concurrency:
  group: ${{ github.ref }}
  cancel-in-progress: ${{ github.event_name == 'pull_request' }}

env:
  RUSTUP_TOOLCHAIN: "1.95"

jobs:
  test:
    runs-on: ubuntu-24.04
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v5
        with: { persist-credentials: false }
      - run: rustup toolchain install "$RUSTUP_TOOLCHAIN" --profile minimal --component clippy,rustfmt
      - uses: Swatinem/rust-cache@v2
      - uses: actions/setup-python@v6
        with: { python-version: "3.11" }
      - uses: actions/setup-node@v5
        with: { node-version: 22 }
      - uses: mamba-org/setup-micromamba@v2
      - name: Allow the network namespaces in which apps that name public hosts are tested
        run: sudo sysctl kernel.apparmor_restrict_unprivileged_userns=0
      - run: .ci/run

  image:
    strategy:
      matrix:
        include:
          - { runner: ubuntu-24.04, arch: amd64 }
          - { runner: ubuntu-24.04-arm, arch: arm64 }
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 45
    env:
      IMAGE: seawall:${{ matrix.arch }}
    steps:
      - uses: actions/checkout@v5
        with: { persist-credentials: false }
      - run: docker build --tag "$IMAGE" .
      - name: Start it on a read-only root, and stop it cleanly
        run: |
          docker run --detach --name seawall --read-only --cap-drop ALL "$IMAGE"
          trap 'docker logs seawall' EXIT
          timeout 60 sh -c 'until docker inspect --format "{{.State.Health.Status}}" seawall | grep -qx healthy; do sleep 1; done'
          docker stop -t 30 seawall
          test "$(docker wait seawall)" = 0
      - if: github.ref_type == 'tag'
        run: docker save --output image-${{ matrix.arch }}.tar "$IMAGE"
      - if: github.ref_type == 'tag'
        uses: actions/upload-artifact@v4
        with:
          name: image-${{ matrix.arch }}
          path: image-*.tar

  binary:
    if: github.ref_type == 'tag'
    strategy:
      matrix:
        include: # Linux builds in Debian 12: a binary linked on the runner would need a newer glibc
          - { runner: ubuntu-24.04, container: "rust:1.95-bookworm", target: x86_64-unknown-linux-gnu }
          - { runner: ubuntu-24.04-arm, container: "rust:1.95-bookworm", target: aarch64-unknown-linux-gnu }
          - { runner: macos-15, container: "", target: aarch64-apple-darwin }
    runs-on: ${{ matrix.runner }}
    container: ${{ matrix.container }}
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v5
        with: { persist-credentials: false }
      - run: rustup toolchain install "$RUSTUP_TOOLCHAIN" --profile minimal --component llvm-tools
      - name: Build it with a profile
        run: |
          binary=$(scripts/build-with-profile.sh)
          cp "$binary" seawall
      - name: Check that glibc 2.35, as in Ubuntu 22.04, is enough
        if: runner.os == 'Linux'
        run: |
          needed=$(objdump -T seawall | grep -oP 'GLIBC_\K[0-9.]+' | sort -V | tail -n 1)
          dpkg --compare-versions "$needed" le-nl 2.35
      - name: Pack it, if it is the version that the tag names
        run: |
          test "$(./seawall --version)" = "seawall ${GITHUB_REF_NAME#v}"
          tar -czf "seawall-$GITHUB_REF_NAME-${{ matrix.target }}.tar.gz" LICENSE seawall
      - uses: actions/upload-artifact@v4
        with:
          name: binary-${{ matrix.target }}
          path: seawall-*.tar.gz

  release:
    needs: [test, image, binary]
    runs-on: ubuntu-24.04
    timeout-minutes: 15
    permissions:
      contents: write
    steps:
      - uses: actions/checkout@v5
        with: { persist-credentials: false }
      - uses: actions/download-artifact@v5
        with: { path: dist, merge-multiple: true }
      - name: Push the image
        if: vars.IMAGE_REPOSITORY != ''
        env:
          REPOSITORY: ${{ vars.IMAGE_REPOSITORY }}
          REGISTRY_USER: ${{ secrets.REGISTRY_USER }}
          REGISTRY_PASSWORD: ${{ secrets.REGISTRY_PASSWORD }}
        run: |
          image="$REPOSITORY:${GITHUB_REF_NAME#v}"
          docker login "${REPOSITORY%%/*}" --username "$REGISTRY_USER" --password-stdin <<< "$REGISTRY_PASSWORD"
          for arch in amd64 arm64; do
            docker load --input "dist/image-$arch.tar"
            docker tag "seawall:$arch" "$image-$arch"
            docker push "$image-$arch"
          done
          docker buildx imagetools create --tag "$image" "$image-amd64" "$image-arm64"
      - name: Publish the binaries and the chart
        env:
          GH_TOKEN: ${{ github.token }}
        run: |
          helm package charts/seawall --destination dist
          cd dist
          sha256sum seawall-* > SHA256SUMS
          gh release create "$GITHUB_REF_NAME" --verify-tag --generate-notes seawall-* SHA256SUMS
