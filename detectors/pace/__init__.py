"""Which rank is slow, and by how much."""
