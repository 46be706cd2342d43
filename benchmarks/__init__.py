"""Speed against each framework's own optimizers. Run `python -m benchmarks --help`."""
