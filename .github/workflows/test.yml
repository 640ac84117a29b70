name: test

on:
  push:
    branches: ["**"]
  pull_request:
  workflow_call:

permissions:
  contents: read

jobs:
  test:
    runs-on: ubuntu-24.04
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v6
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
          cache: pip
          cache-dependency-path: constraints.txt
      - name: Install bcc
        run: sudo apt-get update -qq && sudo apt-get install -y -qq python3-bpfcc
      - run: make lint
      # Without Docker the tests would fall back to Maven's Kafka and to chDB, and still pass.
      - name: Require Docker
        run: sudo docker info
      # The probes' tests need root. sudo drops CI, which turns a missing service into a failure.
      - name: Test, with Kafka and ClickHouse in testcontainers
        run: sudo env CI=true "PATH=$PATH" make test
