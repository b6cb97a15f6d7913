name: Conformance on a GPU

on:
  schedule:
    - cron: "17 3 * * *"
  workflow_dispatch:

permissions:
  contents: read

jobs:
  conformance:
    runs-on: self-hosted # one with an NVIDIA GPU
    timeout-minutes: 60
    env:
      DSV4_URL: ${{ vars.DSV4_URL }}
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - run: pip install "git+$DSV4_URL"
      # `cuda` fails if the runner has lost its GPU. Each night draws a new seed.
      - run: pytest -p pytest_dsv4 -n 4 --dsv4-device=cuda --dsv4-report=report --junitxml=report/junit.xml
      - if: always()
        run: cat report/report.md >> "$GITHUB_STEP_SUMMARY"
      - if: always()
        uses: actions/upload-artifact@v4
        with:
          name: conformance-gpu
          path: report
