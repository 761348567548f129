"""What benchmarks and tests share: test checkpoints, media, the fake GPU and the mock driver."""
