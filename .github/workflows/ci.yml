name: CI
on:
  push:
    branches: [main]
  pull_request:
permissions:
  contents: read
jobs:
  linux:
    runs-on: ubuntu-24.04
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v4
      - uses: astral-sh/setup-uv@v6
      - run: .ci/run
  # The test device is built for Linux, so a Mac runs the tests of pure code, the main job and the doctor.
  apple-silicon:
    runs-on: macos-14
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v4
      - uses: astral-sh/setup-uv@v6
      - run: make quick run
      - run: .venv/bin/macml-doctor --no-probe
      # A runner's GPU is virtual, so what it does is worth reading and no reason to fail.
      - run: make test-metal
        continue-on-error: true
