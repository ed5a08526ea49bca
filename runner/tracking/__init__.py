"""Readers of events: the terminal, MLflow and the report."""
