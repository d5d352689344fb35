"""`python -m onnxloop`."""

from onnxloop.cli import main

main()
