"""What the verbs return. The fields are those of `--json`."""
