"""This package decides what stays on the chip, and inserts the copies for what does not."""
