"""Division and its derivatives, with the broadcast sums in the same pass."""
