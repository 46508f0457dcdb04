"""Other people's models: finding them, their weights and tokenizers, and loading any run."""
