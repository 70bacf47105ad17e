"""Assignment of rows to target-encoding folds and to the validation set."""
