"""One folder for each library that computes steps. `guard/backend.py` says what each must do."""
