"""A translator for each TFLite operator."""
