"""Raw input to model input, and model output to answers.

A logged MLflow model carries a copy of this folder under another name. So its imports are relative, and it
imports nothing else of ours.
"""
