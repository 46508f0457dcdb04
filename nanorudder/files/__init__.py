"""Files beyond what the scripts read: tables, JSON arrays, prompts, large corpora, old formats."""
