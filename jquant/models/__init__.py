"""The decoder: its spec, loading, tensor parallelism and calibration."""
