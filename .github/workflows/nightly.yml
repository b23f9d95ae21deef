name: Nightly

on:
  schedule:
    - cron: "17 13 * * *"
  workflow_dispatch:

permissions: {}

# Each night starts from the history that the one before it left.
concurrency:
  group: nightly-${{ github.ref }}

jobs:
  matrix:
    runs-on: ubuntu-latest
    # The scoreboard takes hours.
    timeout-minutes: 360
    permissions:
      actions: read # to fetch the history
      contents: read
    outputs:
      reported: ${{ steps.summary.outputs.reported }}
      regressed: ${{ steps.summary.outputs.regressed }}
      # A second artifact of one name fails the deploy, so each attempt at this job has its own.
      pages: github-pages-${{ github.run_attempt }}
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version-file: .python-version
      - run: python -m pip install tox tox-uv

      - name: Fetch the history
        id: history
        env:
          GH_TOKEN: ${{ github.token }}
        # A fork's pull request can upload an artifact of the same name, so only this branch's own count.
        # An earlier attempt at this very run does not, or tonight would be compared with itself.
        run: |
          run_id=$(gh api "repos/$GITHUB_REPOSITORY/actions/artifacts?name=conformance-history&per_page=100" --jq '
            [.artifacts[] | select((.expired | not)
              and .workflow_run.head_repository_id == .workflow_run.repository_id
              and (.workflow_run.id | tostring) != env.GITHUB_RUN_ID
              and .workflow_run.head_branch == env.GITHUB_REF_NAME)]
            | max_by(.created_at) | .workflow_run.id // empty')
          if [ -n "$run_id" ]; then
            gh run download "$run_id" --name conformance-history --dir conformance-history
          fi

      - name: Test the newest PyTorch nightly
        env:
          TORCHCONFORM_NIGHTLY_INDEX: ${{ vars.TORCHCONFORM_NIGHTLY_INDEX }}
          SUBJECTS: ${{ vars.PUBLISH_SCOREBOARD == 'true' && 'scoreboard' || '' }}
        run: tox -e "nightly${SUBJECTS:+-$SUBJECTS}"

      - name: Drop the oldest nights
        if: ${{ !cancelled() && hashFiles('conformance-history/*.json') != '' }}
        # The history page shows 365, and a year of scoreboards would fill the runner's disk.
        run: du -k conformance-history/*.json | tac | awk '(kb += $1) > 4e6 || NR > 365 { print $2 }' | xargs -r rm

      - name: Keep the history
        # After a failed fetch, this would put an empty history in the place of the real one.
        if: ${{ !cancelled() && steps.history.outcome == 'success' }}
        uses: actions/upload-artifact@v6
        with:
          name: conformance-history
          path: conformance-history
          if-no-files-found: ignore
          overwrite: true

      - name: Write the job summary
        id: summary
        if: ${{ !cancelled() && hashFiles('conformance-report/summary.md') != '' }}
        run: |
          cat conformance-report/summary.md >> "$GITHUB_STEP_SUMMARY"
          echo "reported=true" >> "$GITHUB_OUTPUT"
          if [ -f conformance-report/regressions.md ]; then
            echo "regressed=true" >> "$GITHUB_OUTPUT"
          fi

      - name: Publish the report
        if: ${{ !cancelled() && steps.summary.outputs.reported }}
        uses: actions/upload-artifact@v6
        with:
          name: conformance-report
          path: conformance-report
          overwrite: true

      - name: Package the report for GitHub Pages
        if: ${{ !cancelled() && steps.summary.outputs.reported && vars.PUBLISH_TO_PAGES == 'true' }}
        uses: actions/upload-pages-artifact@v4
        with:
          name: github-pages-${{ github.run_attempt }}
          path: conformance-report

  # The jobs that can write run none of the code under test.
  issue:
    needs: matrix
    if: ${{ !cancelled() && needs.matrix.outputs.regressed && github.ref_name == (github.event.repository.default_branch || github.ref_name) }}
    runs-on: ubuntu-latest
    timeout-minutes: 10
    permissions:
      issues: write
    steps:
      - uses: actions/download-artifact@v7
        with:
          name: conformance-report
      - name: Open the issue, or add to the open one
        env:
          GH_TOKEN: ${{ github.token }}
          GH_REPO: ${{ github.repository }}
          LABEL: nightly-regression
        run: |
          printf '\n[The run and its report](%s)\n' \
            "$GITHUB_SERVER_URL/$GITHUB_REPOSITORY/actions/runs/$GITHUB_RUN_ID" >> regressions.md
          gh label create "$LABEL" --force --color B60205 --description "Found by the nightly conformance run"
          number=$(gh issue list --label "$LABEL" --state open --limit 1 --json number --jq '.[0].number // empty')
          if [ -n "$number" ]; then
            gh issue comment "$number" --body-file regressions.md
          else
            gh issue create --title "Regressions on the PyTorch nightly" --label "$LABEL" --body-file regressions.md
          fi

  pages:
    needs: matrix
    if: ${{ !cancelled() && needs.matrix.outputs.reported && vars.PUBLISH_TO_PAGES == 'true' }}
    runs-on: ubuntu-latest
    timeout-minutes: 10
    permissions:
      id-token: write
      pages: write
    environment:
      name: github-pages
      url: ${{ steps.deploy.outputs.page_url }}
    steps:
      - id: deploy
        uses: actions/deploy-pages@v4
        with:
          artifact_name: ${{ needs.matrix.outputs.pages }}
