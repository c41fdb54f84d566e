# A weekly GitHub Actions job that fails on skew which skew-exceptions.toml does not accept.
# The runner needs `oc` and `sluice`. The secrets are kubeconfigs of two clusters of one release and platform:
# one installed with it, and one updated to it. docs/how-to/skew.md says which update chains to cover.
name: Born-in skew
on:
  schedule:
    - cron: "17 3 * * 1"
  workflow_dispatch:
permissions:
  contents: read
jobs:
  skew:
    runs-on: self-hosted
    steps:
      - uses: actions/checkout@v4
      - name: Gather and compare
        env:
          FRESH: ${{ secrets.FRESH_KUBECONFIG }}
          UPDATED: ${{ secrets.UPDATED_KUBECONFIG }}
        run: |
          # Must-gathers hold credentials, so only the reports are kept.
          work=$(mktemp -d)
          trap 'rm -rf "$work"' EXIT
          export KUBECONFIG=$work/kubeconfig
          for cluster in FRESH UPDATED; do
            printenv "$cluster" >"$KUBECONFIG"
            oc adm must-gather --dest-dir "$work/$cluster"
          done
          mkdir -p report
          sluice skew diff "$work/FRESH" "$work/UPDATED" --exceptions skew-exceptions.toml \
            --junit report/junit.xml --html report/skew.html
      - uses: actions/upload-artifact@v4
        if: always()
        with:
          name: skew
          path: report/
