"""`make bench`: macml-train against what a competent user would write. See docs/performance.md."""
