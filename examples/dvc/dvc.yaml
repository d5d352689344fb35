# `dvc repro` compiles again when the model, the sample or the options change.
stages:
  compile:
    cmd: onnxloop compile model.onnx -o build/ --config onnxloop.toml --json > record.json
    deps:
      - model.onnx
      - sample.npz
      - onnxloop.toml
    outs:
      - build
    metrics:
      - record.json:
          cache: false
