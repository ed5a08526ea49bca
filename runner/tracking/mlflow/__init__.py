"""The only code that imports MLflow."""
