# Verifies models on every big-endian target: deploykit ci configs/big-endian.yaml
# Paths are relative to this file.
version: 1
profiles: [armeb, armeb-v5, aarch64_be, mips, mips64, powerpc, powerpc64, s390x]
models:
  - path: ../examples/digits.onnx
    name: digits
instructions: true
