"""Questions asked of plans: tuning, calibration, other machines and benchmarks."""
