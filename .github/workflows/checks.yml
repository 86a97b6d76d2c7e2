name: checks
on:
  push:
    branches: [main]
  pull_request:
permissions:
  contents: read
env:
  # The runners have no GPU, and too little disk for torch's CUDA build.
  TORCH_INDEX: https://download.pytorch.org/whl/cpu
jobs:
  changes:
    runs-on: ubuntu-latest
    outputs:
      projects: ${{ steps.find.outputs.projects }}
    steps:
      - uses: actions/checkout@v4
        with:
          fetch-depth: 0
      - id: find
        env:
          BASE: ${{ github.event.pull_request.base.sha || github.event.before }}
        run: echo "projects=$(python3 .ci/changed.py "$BASE")" >> "$GITHUB_OUTPUT"

  lint:
    runs-on: ubuntu-latest
    timeout-minutes: 20
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: |
          go install github.com/rhysd/actionlint/cmd/actionlint@v1.7.12
          echo "$(go env GOPATH)/bin" >> "$GITHUB_PATH"
      - run: pip install nox && nox -s ruff mypy actionlint

  project:
    needs: changes
    if: needs.changes.outputs.projects != '[]'
    runs-on: ubuntu-latest
    timeout-minutes: 45
    strategy:
      fail-fast: false
      matrix:
        project: ${{ fromJSON(needs.changes.outputs.projects) }}
    env:
      PROJECT: ${{ matrix.project }}
      REQUIRE_BROWSER: "1"
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: pip install nox && nox -s "tests($PROJECT)"
      - run: nox -s contract -- --project "$PROJECT"
      - if: matrix.project != 'gencore'
        run: nox -s "install($PROJECT)"
