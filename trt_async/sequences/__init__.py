"""State that is carried from step to step: its kinds, its slots and the layouts of steps."""
