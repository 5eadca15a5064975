"""The parts of `deploy`: releases on a device, and their tests."""
