"""What turns a model's outputs into answers. Each is a row in `table.py`."""
