"""The folders of Transformers and Sentence Transformers, read without PyTorch. `reader` is the way in."""
