"""The data sources that configs name."""
