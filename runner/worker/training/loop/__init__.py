"""The loops that drive a model's steps: training, evaluation and prediction."""
