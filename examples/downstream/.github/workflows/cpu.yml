name: Conformance on a CPU

on:
  pull_request:
  push:
    branches: [main]

permissions:
  contents: read

jobs:
  conformance:
    runs-on: ubuntu-latest
    timeout-minutes: 20
    env:
      DSV4_URL: ${{ vars.DSV4_URL }}
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - run: pip install torch --index-url https://download.pytorch.org/whl/cpu
      - run: pip install "git+$DSV4_URL"
      # A fixed seed, so that a pull request goes red only for what it changes.
      - run: pytest -p pytest_dsv4 --dsv4-device=cpu --dsv4-seed=0 --dsv4-report=report --junitxml=report/junit.xml
      - if: always()
        run: cat report/report.md >> "$GITHUB_STEP_SUMMARY"
      - if: always()
        uses: actions/upload-artifact@v4
        with:
          name: conformance-cpu
          path: report
