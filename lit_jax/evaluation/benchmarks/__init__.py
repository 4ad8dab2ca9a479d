"""The papers' benchmarks: where their images are, and which published prompts go with them."""
