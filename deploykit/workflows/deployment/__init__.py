"""The parts of `deploy`: releases on a device, their tests and interfaces, and switching them."""
