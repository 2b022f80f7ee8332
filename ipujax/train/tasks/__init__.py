"""What a model is trained to do: each task's data, loss, metrics and answers."""
