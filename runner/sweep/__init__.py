"""`macml-train -m`: Hydra's sweeper proposes candidates, and each trial is a supervised run."""
