"""A fitted model, its predictor and its explanations. Nothing here imports training code."""
