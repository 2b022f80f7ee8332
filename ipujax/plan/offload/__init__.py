"""Across memories: what stays on the chip, and the copies for what does not."""
