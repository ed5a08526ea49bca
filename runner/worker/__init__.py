"""One attempt: applies a plan, then runs the job under guard."""
