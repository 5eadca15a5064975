"""The cross-build of TVM's runtime and the agent. The C++ is in native/."""
