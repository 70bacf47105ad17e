"""Saved models as plain, versioned data, their migrations, and training checkpoints."""
