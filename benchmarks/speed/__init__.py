"""The benchmarks behind `run.py`: throughput, the peers' learning curves, and scaling."""
