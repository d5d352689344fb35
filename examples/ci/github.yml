# Copy to .github/workflows/models.yml. The job fails if a model fails its check or misses a gate.
name: models
on: [push, pull_request]
permissions:
  contents: read
jobs:
  compile:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - name: Install
        run: pip install -r requirements.txt # which names onnxloop's git URL or wheel
      - uses: actions/cache@v4
        with:
          path: ~/.cache/onnxloop
          key: onnxloop-${{ hashFiles('requirements.txt', 'models/**') }}
          restore-keys: onnxloop-
      - name: Compile
        run: |
          mkdir -p reports
          onnxloop compile models/*/model.onnx -o build/ --require-check --min-speedup 1.5 \
            --html reports --json > reports/records.jsonl
      - uses: actions/upload-artifact@v4
        if: always() # a report says why a gate was missed
        with:
          name: reports
          path: reports
      - uses: actions/upload-artifact@v4
        with:
          name: models
          path: build
