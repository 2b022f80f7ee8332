"""Reading text for each task, and turning it into rows of token ids."""
