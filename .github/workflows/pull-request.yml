# Times a pull request's kernels against its base's. docs/pull-requests.md explains it.
name: pull request

on: pull_request

permissions:
  contents: read

env:
  SUITE: examples/leaky_relu.toml
  PLUGIN: examples/cupy_leaky_relu.py

jobs:
  ab:
    # This skips a fork that leaves the file alone. Only the settings in docs/pull-requests.md stop one that edits it.
    if: vars.GPUBENCH_MACHINE != '' && github.event.pull_request.head.repo.full_name == github.repository
    runs-on: [self-hosted, linux, gpu]
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v6
        with:
          fetch-depth: 0 # so that submodules have the base's commits too
          submodules: recursive

      - name: Time both versions
        run: make ab SUITE="$SUITE" ARGS="--plugin $PLUGIN --base HEAD^1 --allow new --allow mended --save reports/ab.md --save reports/ab.xml"

      - name: Write the summary
        if: ${{ !cancelled() && hashFiles('reports/ab.md') != '' }}
        run: cat reports/ab.md >> "$GITHUB_STEP_SUMMARY"
