"""What `doctor` and `bench` run."""
