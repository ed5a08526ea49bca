"""The name of everything in a run folder or a sweep folder. docs/formats.md says what each holds."""

JOB = "job.json"
EVENTS = "events.jsonl"
SUMMARY = "summary.json"
REPORT = "report.html"
MODEL = "model.keras"
WEIGHTS = "weights.npz"
INPUTS = "inputs.json"
CHECKPOINTS = "checkpoints"
LOGS = "logs"
HYDRA = ".hydra"
PREDICTIONS = "predictions"
OUT_OF_FOLD = "out_of_fold.csv"

SWEEP = "sweep.json"
RESULTS = "results.csv"
MULTIRUN = "multirun.yaml"

# In the cache.
PARSED_TABLES = "tables"

# These are of use only while a job is unfinished.
LOCK = ".lock"
RESERVE = ".reserve"
STOP = ".stop"
PARTIAL_OUTPUT = "output.partial"
CALL = "call.pickle"
RESULT = "result.pickle"
STDIN = "stdin.bin"
STDIN_ENDED = "stdin.ended"
STEPS = "steps"
PROBES = "probes.jsonl"
