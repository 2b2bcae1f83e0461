"""Speed and memory. docs/benchmarks.md has the method and the figures."""
