"""The timing model against real hardware: measurements, the published runs rebuilt, and calibration."""
