# Benchmarks every night on a self-hosted GPU runner. docs/nightly.md explains the setup.
name: nightly

on:
  schedule:
    - cron: "17 2 * * *"
  workflow_dispatch:

permissions:
  contents: read

concurrency: nightly

jobs:
  benchmark:
    # Set this repository variable to the runner's label for the history, such as lab-h100.
    if: vars.GPUBENCH_MACHINE != ''
    runs-on: [self-hosted, linux, gpu]
    timeout-minutes: 60
    permissions:
      contents: write
    outputs:
      page: ${{ steps.page.outcome }}
    steps:
      - uses: actions/checkout@v6

      - name: Check out the results branch, or start it
        run: |
          git worktree prune
          if git ls-remote --exit-code --heads origin results; then
            git fetch origin results
            git worktree add --detach history FETCH_HEAD
          elif [ $? = 2 ]; then
            empty=$(git -c user.name=gpubench -c user.email=gpubench@localhost commit-tree -m "Start the results" "$(git mktree </dev/null)")
            git worktree add --detach history "$empty"
          else
            exit 1
          fi

      - name: Run and gate
        env:
          MACHINE: ${{ vars.GPUBENCH_MACHINE }}
        run: make nightly HISTORY=history REPORTS=reports ARGS="--device cuda --machine $MACHINE"

      - name: Keep the result
        if: ${{ !cancelled() && hashFiles('history/*.json') != '' }}
        working-directory: history
        env:
          GIT_AUTHOR_NAME: gpubench
          GIT_AUTHOR_EMAIL: gpubench@localhost
          GIT_COMMITTER_NAME: gpubench
          GIT_COMMITTER_EMAIL: gpubench@localhost
        run: |
          git add --all
          git diff --cached --quiet || git commit -m "Add the result for ${GITHUB_SHA::8}"
          git push origin HEAD:refs/heads/results || { git pull --rebase origin results && git push origin HEAD:refs/heads/results; }

      - name: Write the summary
        if: ${{ !cancelled() && hashFiles('reports/summary.md') != '' }}
        run: cat reports/summary.md >> "$GITHUB_STEP_SUMMARY"

      - name: Upload the page
        id: page
        if: ${{ !cancelled() && hashFiles('reports/index.html') != '' }}
        uses: actions/upload-pages-artifact@v5
        with:
          path: reports

  publish:
    needs: benchmark
    if: ${{ !cancelled() && needs.benchmark.outputs.page == 'success' }}
    runs-on: ubuntu-latest
    permissions:
      pages: write
      id-token: write
    environment:
      name: github-pages
      url: ${{ steps.deploy.outputs.page_url }}
    steps:
      - id: deploy
        uses: actions/deploy-pages@v5
