"""Files of embeddings, and exact search in them."""
