"""What a model predicts: label encoders, label statistics, links, losses and metrics."""
