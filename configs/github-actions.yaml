# Copy this to .github/workflows/big-endian.yaml, with a deploykit-ci.yaml at the repository's root
# and deploykit in requirements.txt.
name: big-endian
on: [push, pull_request]
jobs:
  verify:
    runs-on: ubuntu-latest
    env:
      DEPLOYKIT_CACHE: ${{ github.workspace }}/.deploykit-cache
    steps:
      - uses: actions/checkout@v4
        with:
          lfs: true
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
          cache: pip
      # The cache is keyed by content inside, so an outdated one is harmless and still saves time.
      - uses: actions/cache@v4
        with:
          path: .deploykit-cache
          key: deploykit-${{ hashFiles('requirements.txt', 'deploykit-ci.yaml') }}
          restore-keys: deploykit-
      - run: sudo apt-get update && sudo apt-get install --yes qemu-user
      - run: pip install -r requirements.txt
      - run: deploykit ci --junit report.xml --html report.html
      - uses: actions/upload-artifact@v4
        if: always()
        with:
          name: deploykit-report
          path: report.*
