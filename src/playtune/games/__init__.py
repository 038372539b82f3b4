"""What a game is, the loop that plays it, and the rewards that judge it."""
