"""What a model file says, and converting it to another precision."""
