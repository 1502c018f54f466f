"""Speed and statistical benchmarks. `python -m benchmarks --help` lists them."""
