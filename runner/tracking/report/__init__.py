"""The files that people read afterwards: `report.html` and `results.csv`."""
