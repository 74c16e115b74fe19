# Save this as .github/workflows/tine.yml. It needs no secret: the gate is offline.
name: tine
on: pull_request
permissions:
  contents: read
jobs:
  gate:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v4
        with:
          fetch-depth: 0
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - name: Install the agent's packages, with tine among them
        run: pip install -r requirements.txt
      - name: Set up the diff driver
        run: tine init
      - name: Replay the suite
        run: tine gate golden --trust --markdown "$RUNNER_TEMP/gate.md"
      - name: Report the gate, and how the recordings changed
        if: always()
        run: |
          cat "$RUNNER_TEMP/gate.md" >> "$GITHUB_STEP_SUMMARY"
          {
            printf '\n## Recordings\n\n```diff\n'
            git diff "origin/$GITHUB_BASE_REF...HEAD" -- '*.tine' | head -c 500000
            printf '\n```\n'
          } >> "$GITHUB_STEP_SUMMARY"
