"""What a step costs, and whether it fits."""
