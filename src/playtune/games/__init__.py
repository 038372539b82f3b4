"""The game interface, the loop that plays games, and the rewards that score them."""
