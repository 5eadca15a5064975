# Copy this to .github/workflows/big-endian.yaml, with a deploykit-ci.yaml at the repository's root.
#
# Install deploykit from its git repository, never by name alone: the package of that name on PyPI
# is another project. In your clone of deploykit, this prints the line for requirements.txt:
#
#   echo "deploykit[tflite] @ git+$(git remote get-url origin)@$(git rev-parse HEAD)"
name: big-endian
on: [push, pull_request]
permissions:
  contents: read
jobs:
  verify:
    runs-on: ubuntu-latest
    env:
      DEPLOYKIT_CACHE: ${{ github.workspace }}/.deploykit-cache
    steps:
      - uses: actions/checkout@v7
        with:
          lfs: true
      - uses: actions/setup-python@v7
        with:
          python-version: "3.11"
          cache: pip
      # The cache is keyed by content inside, so an outdated one is harmless and still saves time.
      - uses: actions/cache@v6
        with:
          path: .deploykit-cache
          key: deploykit-${{ hashFiles('requirements.txt', 'deploykit-ci.yaml') }}
          restore-keys: deploykit-
      - run: sudo apt-get update && sudo apt-get install --yes qemu-user
      - run: pip install -r requirements.txt
      - run: deploykit ci --junit report.xml --html report.html
      - uses: actions/upload-artifact@v7
        if: always()
        with:
          name: deploykit-report
          path: report.*
