"""What a run tells people: metrics.jsonl, dashboards and report.html."""
